//! The table of calls. A row draws its arguments from the [`Turn`], which plants the faults, and
//! says what the result must be.

use allcomm::Result;

use super::memory::Memory;
use super::number::Number;
use super::turn::Turn;

type Row<T, M> = (&'static str, fn(&mut Turn<T, M>) -> Result<()>);

pub fn table<T: Number, M: Memory>() -> [Row<T, M>; 11] {
    [
        ("all_reduce", |turn| {
            let len = turn.count();
            let op = turn.op();
            let src = turn.mine(len);
            let result = turn.folded(0..len, op);
            turn.apart(src, &result, |world, src, dst| world.all_reduce(src, dst, op))
        }),
        ("all_reduce_in_place", |turn| {
            let len = turn.count();
            let op = turn.op();
            let before = turn.mine(len);
            let result = turn.folded(0..len, op);
            turn.in_place(before, &result, |world, buffer| world.all_reduce_in_place(buffer, op))
        }),
        ("all_reduce_scalar", |turn| {
            let op = turn.op();
            let value = turn.mine(1)[0];
            let result = turn.folded(0..1, op)[0];
            let got = turn.call(|world| world.all_reduce_scalar(value, op))?;
            assert_eq!(got, result, "{turn}");
            Ok(())
        }),
        ("all_gather", |turn| {
            let len = turn.count();
            let src = turn.mine(len);
            let result = turn.gathered(len);
            turn.apart(src, &result, |world, src, dst| world.all_gather(src, dst))
        }),
        ("all_gather_in_place", |turn| {
            let len = turn.count();
            let mut before = turn.noise(turn.size * len);
            let result = turn.gathered(len);
            before[turn.rank * len..][..len].copy_from_slice(turn.mine(len));
            turn.in_place(&before, &result, |world, whole| world.all_gather_in_place(whole))
        }),
        ("reduce_scatter", |turn| {
            let len = turn.count_of_each();
            let op = turn.op();
            let rank = turn.rank;
            let src = turn.mine(turn.size * len);
            let result = turn.folded(rank * len..(rank + 1) * len, op);
            turn.apart(src, &result, |world, src, dst| world.reduce_scatter(src, dst, op))
        }),
        ("broadcast", |turn| {
            let len = turn.count();
            let root = turn.root();
            let before = turn.mine(len);
            let result = turn.operand(root, len);
            turn.in_place(before, result, |world, buffer| world.broadcast(buffer, root))
        }),
        ("reduce_in_place", |turn| {
            let len = turn.count();
            let op = turn.op();
            let root = turn.root();
            let before = turn.mine(len);
            let result = if turn.rank == root { turn.folded(0..len, op) } else { before.to_vec() };
            turn.in_place(before, &result, |world, buffer| world.reduce_in_place(buffer, op, root))
        }),
        ("all_to_all", |turn| {
            let len = turn.count_of_each();
            let block = |from| &turn.operand(from, turn.size * len)[turn.rank * len..][..len];
            let result = Vec::from_iter((0..turn.size).flat_map(block).copied());
            turn.apart(turn.mine(turn.size * len), &result, |world, src, dst| {
                world.all_to_all(src, dst)
            })
        }),
        ("scatter", |turn| {
            let len = turn.count_of_each();
            let root = turn.root();
            let result = &turn.operand(root, turn.size * len)[turn.rank * len..][..len];
            let whole = turn.store(turn.mine(turn.size * len));
            turn.in_place(&turn.noise(len), result, |world, part| world.scatter(&whole, part, root))
        }),
        ("barrier", |turn| turn.world.barrier()),
    ]
}
