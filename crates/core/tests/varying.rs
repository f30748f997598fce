//! What is said about parts that can't be right. `allcomm check` has those that are.

mod common;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::Parts;
use common::{fails, on_host_routes, still_works};

#[test]
fn bad_parts_are_named_and_nothing_is_written() {
    on_host_routes(3, |world| {
        let (me, mut dst) = (world.rank(), [9u8; 6]);
        let table = [
            (Parts::packed(&[2, 2]), "2 counts, but there are 3 ranks"),
            (Parts::new(&[2; 3], &[0; 4]), "4 offsets"),
            (Parts::new(&[2; 3], &[0, 2, 5]), "part 2, of 2 elements from 5 on, passes the end"),
            (Parts::new(&[2; 3], &[0, 2, usize::MAX]), "passes the end"),
            (Parts::new(&[2; 3], &[3, 0, 4]), "parts 0 and 2 of the destination overlap"),
        ];
        for (parts, words) in table {
            let kind = if me == 1 { InvalidArgument } else { PeerFailed };
            fails(world.gather_varying(&[1; 2], &mut dst, parts, 1), kind, &[words]);
        }
        // The totals agree, but not the pairs.
        let received = if me == 2 { [1, 3, 2] } else { [2; 3] };
        let (sent, received) = (Parts::packed(&[2; 3]), Parts::packed(&received));
        let outcome = world.all_to_all_varying(&[1; 6], sent, &mut dst, received);
        let words = ["rank 0 sends 2 x u8 to rank 2, which expects 1"];
        assert_eq!(fails(outcome, Mismatch, &words).ranks(), [0, 2]);
        assert_eq!(dst, [9; 6]);
        still_works(&world);
    });
}
