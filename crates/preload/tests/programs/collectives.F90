! The collectives from Fortran, through the binding that -DBINDING names: 77, 90 or 8.
program collectives
#if BINDING == 8
  use mpi_f08
#elif BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
  integer :: rank, ranks, error, i
  integer, allocatable :: parts(:), turned(:)
  double precision :: x(3), y(3)
  complex(8) :: z(1)
  logical :: is_odd(1), any_odd(1)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  x = [1.5d0, 2d0, -3d0] * (rank + 1)
  z = cmplx(rank, 1, 8)
  is_odd = mod(rank, 2) == 1
  parts = [(10 * rank + i, i = 1, ranks)]
  turned = parts

  call MPI_Allreduce(x, y, 3, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Allreduce(MPI_IN_PLACE, z, 1, MPI_DOUBLE_COMPLEX, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Allreduce(is_odd, any_odd, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  call MPI_Reduce(y, x, 3, MPI_REAL8, MPI_MAX, ranks - 1, MPI_COMM_WORLD, error)
  call MPI_Bcast(x, 3, MPI_DOUBLE_PRECISION, ranks - 1, MPI_COMM_WORLD, error)
  call MPI_Alltoall(parts, 1, MPI_INTEGER, turned, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  call MPI_Allgather(MPI_IN_PLACE, 1, MPI_INTEGER, parts, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  call MPI_Reduce_scatter_block(MPI_IN_PLACE, turned, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)

  if (rank == 0) print *, x, y, z, any_odd, parts, turned(1), error
  if (rank == 0) print '(a)', 'calls 9'
  call MPI_Finalize(error)
end program
