/* What handles.rs needs of mpi.h, which has it only as macros. */

#include <mpi.h>

MPI_Op allcomm_maxloc(void) { return MPI_MAXLOC; }
MPI_Op allcomm_minloc(void) { return MPI_MINLOC; }
MPI_Datatype allcomm_double_int(void) { return MPI_DOUBLE_INT; }
void *allcomm_in_place(void) { return MPI_IN_PLACE; }
