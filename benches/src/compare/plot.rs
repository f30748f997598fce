//! One section as an SVG: how many times as fast we are, by size or by ranks.

use std::collections::BTreeSet;
use std::path::Path;

use allcomm_types::units::Bytes;
use plotters::prelude::*;

use crate::error::Result;
use crate::results::Series;

/// Okabe and Ito's, which readers with any colour vision can tell apart.
const COLORS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// Draws nothing for a section with one size.
pub fn draw(file: &Path, title: &str, all: &[Series]) -> Result {
    let points = || all.iter().flat_map(|series| &series.points);
    let sizes = Vec::from_iter(BTreeSet::from_iter(points().map(|point| point.column)));
    if sizes.len() < 2 {
        return Ok(());
    }
    let top = points().map(|point| point.ratio).fold(1.0, f64::max) * 1.3;
    let page = SVGBackend::new(file, (760, 420)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(format!("{title}: the peer's time over allcomm's"), ("sans-serif", 20))
        .margin(16)
        .margin_right(32)
        .x_label_area_size(30)
        .y_label_area_size(40)
        .build_cartesian_2d(0..sizes.len() - 1, 0.0..top)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 16))
        .x_label_formatter(&|&index| Bytes(sizes[index]).to_string())
        .y_label_formatter(&|ratio| format!("{ratio}x"))
        .draw()?;
    chart.draw_series(LineSeries::new([(0, 1.0), (sizes.len() - 1, 1.0)], BLACK))?;
    for (series, color) in all.iter().zip(COLORS.iter().cycle()) {
        let line = series
            .points
            .iter()
            .map(|point| (sizes.partition_point(|&size| size < point.column), point.ratio));
        let peer = if series.peer == "mpi" { String::new() } else { format!(", {}", series.peer) };
        chart
            .draw_series(LineSeries::new(line, color.stroke_width(2).filled()).point_size(3))?
            .label(format!("{}{peer}", series.label))
            .legend(|(x, y)| PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2)));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(page.present()?)
}

/// Both solvers' speeds by ranks, in units of plain MPI's on the fewest. Draws nothing for a single solve.
pub fn draw_scaling(file: &Path, solves: &[(u32, [f64; 2])]) -> Result {
    let [(_, [_, unit]), .., (most, _)] = *solves else { return Ok(()) };
    let top = solves.iter().flat_map(|it| it.1).map(|time| unit / time).fold(1.0, f64::max) * 1.1;
    let page = SVGBackend::new(file, (760, 420)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption("The Poisson solver's speed-up, by ranks", ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(30)
        .y_label_area_size(40)
        .build_cartesian_2d(0..most, 0.0..top)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 16))
        .y_label_formatter(&|speed| format!("{speed}x"))
        .draw()?;
    for (side, (name, color)) in ["allcomm", "plain MPI"].into_iter().zip(COLORS).enumerate() {
        let line = solves.iter().map(|(ranks, times)| (*ranks, unit / times[side]));
        chart
            .draw_series(LineSeries::new(line, color.stroke_width(2).filled()).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2)));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15)).draw()?;
    Ok(page.present()?)
}

#[test]
fn a_plot_names_its_sizes_and_series() {
    let point = |column| crate::results::Point { column, time_us: 1.0, ratio: 2.5 };
    let series =
        Series { label: "2 ranks".into(), peer: "copy", points: [8, 1024].map(point).into() };
    let file = std::env::temp_dir().join(format!("allcomm-plot-{}.svg", std::process::id()));
    draw(&file, "Sums", &[series]).unwrap();
    let text = std::fs::read_to_string(&file).unwrap();
    draw_scaling(&file, &[(1, [9.0, 10.0]), (4, [2.0, 3.0])]).unwrap();
    assert!(std::fs::read_to_string(&file).unwrap().contains("plain MPI"));
    std::fs::remove_file(file).unwrap();
    assert!(
        ["Sums", "8 B", "1 KiB", "2 ranks, copy"].iter().all(|word| text.contains(word)),
        "{text}"
    );
}
