//! Sums an array over all ranks: `mpirun -n 4 hello`.

fn main() -> allcomm::Result<()> {
    let world = allcomm::init()?;
    let mine = vec![world.rank() as f64 + 1.0; 1000];
    let mut total = vec![0.0; 1000];
    world.all_reduce(&mine, &mut total, allcomm::Op::Sum)?;
    println!("rank {} of {}: the sum is {}", world.rank(), world.size(), total[0]);
    Ok(())
}
