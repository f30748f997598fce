//! Step 4: a test of the parallel solvers, which needs no launcher.

use crate::{halo, ranks, serial};

#[test]
fn any_number_of_ranks_gives_the_serial_solution() -> allcomm::Result<()> {
    let expected = serial::solve();
    for size in [1, 4, 5] {
        let by_rows = allcomm::run_threads(size, |world| ranks::solve(&world))?;
        assert_eq!(by_rows[0], expected, "rows on {size} ranks");
        let by_blocks = allcomm::run_threads(size, |world| halo::solve(&world))?;
        assert_eq!(by_blocks[0], expected, "blocks on {size} ranks");
    }
    Ok(())
}
