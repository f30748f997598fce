//! Draws a section as an SVG of how many times as fast we are, by size or by ranks.

use std::path::Path;

use allcomm_types::units::Bytes;
use plotters::prelude::*;

use crate::error::Result;
use crate::results::{Section, SolveTimes};

/// These are from Okabe and Ito's palette, whose colours readers with any colour vision can tell apart.
const COLORS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// A plot's width and height in pixels.
const PAGE_SIZE: (u32, u32) = (760, 420);

/// The sample of a line in the legend, which starts at that pixel.
fn legend_line((x, y): (i32, i32), color: RGBColor) -> PathElement<(i32, i32)> {
    PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2))
}

/// Draws the peers' times over ours, by size. It draws nothing for a section with one size.
pub fn draw_by_size(file: &Path, section: &Section) -> Result {
    let sizes = section.columns();
    if sizes.len() < 2 {
        return Ok(());
    }
    let title = section.title;
    // The room above the highest point is for the legend.
    let top = section.points().map(|point| point.ratio).fold(1.0, f64::max) * 1.3;
    let page = SVGBackend::new(file, PAGE_SIZE).into_drawing_area();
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
    let break_even = [(0, 1.0), (sizes.len() - 1, 1.0)];
    chart.draw_series(LineSeries::new(break_even, BLACK))?;
    let index_of = |column| sizes.partition_point(|&size| size < column);
    for (series, color) in section.series.iter().zip(COLORS.into_iter().cycle()) {
        let line = series.points.iter().map(|point| (index_of(point.column), point.ratio));
        let peer = if series.peer == "mpi" { String::new() } else { format!(", {}", series.peer) };
        chart
            .draw_series(LineSeries::new(line, color.stroke_width(2).filled()).point_size(3))?
            .label(format!("{}{peer}", series.label))
            .legend(move |start| legend_line(start, color));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(page.present()?)
}

/// Draws both solvers' speeds by ranks, in units of plain MPI's speed on the fewest ranks. It draws
/// nothing for a single solve.
pub fn draw_scaling(file: &Path, solves: &[SolveTimes]) -> Result {
    let [first, .., last] = solves else { return Ok(()) };
    let mut allcomm_line = Vec::new();
    let mut mpi_line = Vec::new();
    let mut best_speed = 1.0_f64;
    for solve in solves {
        let allcomm_speed = first.mpi_us / solve.allcomm_us;
        let mpi_speed = first.mpi_us / solve.mpi_us;
        allcomm_line.push((solve.ranks, allcomm_speed));
        mpi_line.push((solve.ranks, mpi_speed));
        best_speed = best_speed.max(allcomm_speed).max(mpi_speed);
    }
    let top = best_speed * 1.1;
    let page = SVGBackend::new(file, PAGE_SIZE).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption("The Poisson solver's speed-up, by ranks", ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(30)
        .y_label_area_size(40)
        .build_cartesian_2d(0..last.ranks, 0.0..top)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 16))
        .y_label_formatter(&|speed| format!("{speed}x"))
        .draw()?;
    let lines = [("allcomm", allcomm_line, COLORS[0]), ("plain MPI", mpi_line, COLORS[1])];
    for (name, line, color) in lines {
        chart
            .draw_series(LineSeries::new(line, color.stroke_width(2).filled()).point_size(3))?
            .label(name)
            .legend(move |start| legend_line(start, color));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15)).draw()?;
    Ok(page.present()?)
}

#[test]
fn a_plot_names_its_sizes_and_series() {
    use crate::results::{Point, Series};

    let point = |column| Point { column, time_us: 1.0, ratio: 2.5 };
    let series =
        Series { label: "2 ranks".into(), peer: "copy", points: [8, 1024].map(point).into() };
    let file = std::env::temp_dir().join(format!("allcomm-plot-{}.svg", std::process::id()));
    draw_by_size(&file, &Section { title: "Sums", series: vec![series] }).unwrap();
    let text = std::fs::read_to_string(&file).unwrap();
    let solves = [
        SolveTimes { ranks: 1, allcomm_us: 9.0, mpi_us: 10.0 },
        SolveTimes { ranks: 4, allcomm_us: 2.0, mpi_us: 3.0 },
    ];
    draw_scaling(&file, &solves).unwrap();
    assert!(std::fs::read_to_string(&file).unwrap().contains("plain MPI"));
    std::fs::remove_file(file).unwrap();
    assert!(
        ["Sums", "8 B", "1 KiB", "2 ranks, copy"].iter().all(|word| text.contains(word)),
        "{text}"
    );
}
