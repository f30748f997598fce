! A transpose by MPI_Alltoallw, through the binding that -DBINDING names: 77, 90 or 8.
program typed
#if BINDING == 8
  use mpi_f08
#elif BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
#if BINDING == 8
  type(MPI_Datatype) :: sent(2), received(2)
#else
  integer :: sent(2), received(2)
#endif
  integer :: rank, peer, error, i
  integer :: whole(4, 6), columns(4, 3), rows(2, 6)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  whole = reshape([(i, i = 1, 24)], [4, 6])
  columns = whole(:, 3 * rank + 1 : 3 * rank + 3)
  do peer = 0, 1
    call MPI_Type_create_subarray(2, [4, 3], [2, 3], [2 * peer, 0], MPI_ORDER_FORTRAN, MPI_INTEGER, sent(peer + 1), error)
    call MPI_Type_create_subarray(2, [2, 6], [2, 3], [0, 3 * peer], MPI_ORDER_FORTRAN, MPI_INTEGER, received(peer + 1), error)
    call MPI_Type_commit(sent(peer + 1), error)
    call MPI_Type_commit(received(peer + 1), error)
  end do
  call MPI_Alltoallw(columns, [1, 1], [0, 0], sent, rows, [1, 1], [0, 0], received, MPI_COMM_WORLD, error)
  if (any(rows /= whole(2 * rank + 1 : 2 * rank + 2, :))) call MPI_Abort(MPI_COMM_WORLD, 9, error)
  call MPI_Finalize(error)
end program
