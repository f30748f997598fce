! Device pointers from Fortran, through the binding that -DBINDING names: 77, 90 or 8.
program device
  use iso_c_binding
#if BINDING == 8
  use mpi_f08
#elif BINDING == 90
  use mpi
#endif
  implicit none
#if BINDING == 77
  include 'mpif.h'
#endif
  interface
    subroutine init(flags) bind(c, name='cuInit')
      integer, value :: flags
    end subroutine
    subroutine alloc(at, bytes) bind(c, name='cuMemAlloc_v2')
      import
      type(c_ptr) :: at
      integer(c_size_t), value :: bytes
    end subroutine
    subroutine copy_up(to, from, bytes) bind(c, name='cuMemcpyHtoD_v2')
      import
      integer :: to(*), from(*)
      integer(c_size_t), value :: bytes
    end subroutine
    subroutine copy_down(to, from, bytes) bind(c, name='cuMemcpyDtoH_v2')
      import
      integer :: to(*), from(*)
      integer(c_size_t), value :: bytes
    end subroutine
  end interface
#if BINDING == 8
  type(MPI_Request) :: requests(2)
  type(MPI_Status) :: status
#else
  integer :: requests(2), status(MPI_STATUS_SIZE)
#endif
  integer :: rank, other, error, way, which, done, indices(2), host(2)
  integer, pointer, contiguous :: src(:), dst(:)
  integer(MPI_ADDRESS_KIND) :: position
  type(c_ptr) :: at
  logical :: flag

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  other = 1 - rank
  call init(0)
  call alloc(at, 8_c_size_t)
  call c_f_pointer(at, src, [2])
  call alloc(at, 8_c_size_t)
  call c_f_pointer(at, dst, [2])
  ! Each way completes a receive with room for two integers, of which one comes.
  do way = 1, 7
    call copy_up(src, [10 * way + rank, 0], 8_c_size_t)
    call copy_up(dst, [-1, -1], 8_c_size_t)
    requests(1) = MPI_REQUEST_NULL
    if (way < 6) then
      call MPI_Irecv(dst, 2, MPI_INTEGER, other, way, MPI_COMM_WORLD, requests(2), error)
      call MPI_Barrier(MPI_COMM_WORLD, error)
      call MPI_Send(src, 1, MPI_INTEGER, other, way, MPI_COMM_WORLD, error)
    end if
    flag = .false.
    which = 2
    select case (way)
    case (1)
      call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, error)
    case (2)
      call MPI_Waitany(2, requests, which, status, error)
    case (3)
      do while (.not. flag)
        call MPI_Test(requests(2), flag, MPI_STATUS_IGNORE, error)
      end do
    case (4)
      call MPI_Waitsome(2, requests, done, indices, MPI_STATUSES_IGNORE, error)
      which = done * indices(1)
    case (5)
      call MPI_Wait(requests(2), status, error)
    case (6)
      call MPI_Recv_init(dst, 2, MPI_INTEGER, other, way, MPI_COMM_WORLD, requests(2), error)
      call MPI_Start(requests(2), error)
      call MPI_Send(src, 1, MPI_INTEGER, other, way, MPI_COMM_WORLD, error)
      call MPI_Wait(requests(2), MPI_STATUS_IGNORE, error)
      call MPI_Request_free(requests(2), error)
    case (7)
      call MPI_Sendrecv(src, 1, MPI_INTEGER, other, 0, dst, 2, MPI_INTEGER, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error)
    end select
    call copy_down(host, dst, 8_c_size_t)
    if (any(host /= [10 * way + other, -1]) .or. which /= 2) call MPI_Abort(MPI_COMM_WORLD, way, error)
    if (requests(2) /= MPI_REQUEST_NULL) call MPI_Abort(MPI_COMM_WORLD, way, error)
  end do
  ! The last way has left 70 and 71 on the two ranks, and their sum is 141.
  call MPI_Iallreduce(MPI_IN_PLACE, dst, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, requests(1), error)
  call MPI_Wait(requests(1), MPI_STATUS_IGNORE, error)
  call MPI_Scan(dst, src, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  call copy_down(host, src, 8_c_size_t)
  if (host(1) /= 141 * (rank + 1)) call MPI_Abort(MPI_COMM_WORLD, 8, error)
  ! Packing at a position leaves the bytes before it as they are.
  call copy_up(dst, [-1, -1], 8_c_size_t)
  position = 4
  call MPI_Pack_external('external32', src, 1, MPI_INTEGER, dst, 8_MPI_ADDRESS_KIND, position, error)
  position = 0
  call MPI_Unpack_external('external32', dst, 8_MPI_ADDRESS_KIND, position, src, 2, MPI_INTEGER, error)
  call copy_down(host, src, 8_c_size_t)
  if (any(host /= [-1, 141 * (rank + 1)]) .or. position /= 8) call MPI_Abort(MPI_COMM_WORLD, 9, error)
  call MPI_Finalize(error)
end program
