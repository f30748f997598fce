/* What mpi.h has only as macros. handles.rs declares the other side. */

#include <mpi.h>
#include <stdbool.h>

/* For build/main.rs. */
#ifdef OPEN_MPI
#include <mpi-ext.h>
typedef int allcomm_cfg_open_mpi;
#endif
#if MPI_VERSION >= 4
typedef int allcomm_cfg_large_counts;
#endif

enum kind { SIGNED, UNSIGNED, REAL, COMPLEX, LOGICAL, BYTE, REAL_AND_INT, SIGNED_AND_INT, TWO_REALS };

/* Commonest first. An optional type that this MPI lacks is missing or null. */
void allcomm_each_type(void (*add)(void *, MPI_Datatype, int), void *to) {
#define ADD(type, kind) add(to, MPI_##type, kind)
    ADD(DOUBLE, REAL), ADD(INT, SIGNED), ADD(DOUBLE_PRECISION, REAL), ADD(INTEGER, SIGNED);
    ADD(FLOAT, REAL), ADD(REAL, REAL), ADD(BYTE, BYTE), ADD(LOGICAL, LOGICAL), ADD(C_BOOL, LOGICAL);
    ADD(LONG, SIGNED), ADD(LONG_LONG, SIGNED), ADD(SHORT, SIGNED), ADD(SIGNED_CHAR, SIGNED);
    ADD(UNSIGNED, UNSIGNED), ADD(UNSIGNED_LONG, UNSIGNED), ADD(UNSIGNED_LONG_LONG, UNSIGNED);
    ADD(UNSIGNED_SHORT, UNSIGNED), ADD(UNSIGNED_CHAR, UNSIGNED);
    ADD(INT8_T, SIGNED), ADD(INT16_T, SIGNED), ADD(INT32_T, SIGNED), ADD(INT64_T, SIGNED);
    ADD(UINT8_T, UNSIGNED), ADD(UINT16_T, UNSIGNED), ADD(UINT32_T, UNSIGNED), ADD(UINT64_T, UNSIGNED);
    ADD(AINT, SIGNED), ADD(OFFSET, SIGNED), ADD(COUNT, SIGNED), ADD(CXX_BOOL, LOGICAL);
    ADD(C_FLOAT_COMPLEX, COMPLEX), ADD(C_DOUBLE_COMPLEX, COMPLEX), ADD(COMPLEX, COMPLEX);
    ADD(CXX_FLOAT_COMPLEX, COMPLEX), ADD(CXX_DOUBLE_COMPLEX, COMPLEX), ADD(DOUBLE_COMPLEX, COMPLEX);
    ADD(DOUBLE_INT, REAL_AND_INT), ADD(FLOAT_INT, REAL_AND_INT), ADD(LONG_INT, SIGNED_AND_INT), ADD(2INT, SIGNED_AND_INT);
    ADD(2INTEGER, SIGNED_AND_INT), ADD(2DOUBLE_PRECISION, TWO_REALS), ADD(2REAL, TWO_REALS);
#if defined(MPI_INTEGER1) && defined(MPI_INTEGER2) && defined(MPI_INTEGER4) && defined(MPI_INTEGER8)
    ADD(INTEGER1, SIGNED), ADD(INTEGER2, SIGNED), ADD(INTEGER4, SIGNED), ADD(INTEGER8, SIGNED);
#endif
#if defined(MPI_REAL4) && defined(MPI_REAL8) && defined(MPI_COMPLEX8) && defined(MPI_COMPLEX16)
    ADD(REAL4, REAL), ADD(REAL8, REAL), ADD(COMPLEX8, COMPLEX), ADD(COMPLEX16, COMPLEX);
#endif
}

const MPI_Op allcomm_operators[12] = {MPI_SUM,  MPI_MAX,  MPI_MIN, MPI_PROD, MPI_BAND,   MPI_BOR,
                                      MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MAXLOC, MPI_MINLOC};

const void *const allcomm_in_place = MPI_IN_PLACE;
const int allcomm_root = MPI_ROOT, allcomm_order_c = MPI_ORDER_C;
const int allcomm_topologies[3] = {MPI_CART, MPI_GRAPH, MPI_DIST_GRAPH};
const int allcomm_distributions[3] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_DFLT_DARG};

/* In the order of `Combiner`. Fortran's parameterised types count as predefined. */
int allcomm_combiner(int combiner) {
    const int derived[] = {MPI_COMBINER_DUP,      MPI_COMBINER_CONTIGUOUS,    MPI_COMBINER_VECTOR,
                           MPI_COMBINER_HVECTOR,  MPI_COMBINER_INDEXED,       MPI_COMBINER_HINDEXED,
                           MPI_COMBINER_INDEXED_BLOCK, MPI_COMBINER_HINDEXED_BLOCK, MPI_COMBINER_STRUCT,
                           MPI_COMBINER_SUBARRAY, MPI_COMBINER_DARRAY};
    for (unsigned i = 0; i < sizeof derived / sizeof *derived; i++)
        if (derived[i] == combiner) return i + 1;
    return combiner == MPI_COMBINER_RESIZED;
}

bool allcomm_is_ignored(const void *status) {
#if MPI_VERSION >= 4 && !defined(OPEN_MPI)
    if (status == MPI_F08_STATUS_IGNORE || status == MPI_F08_STATUSES_IGNORE) return true;
#endif
    return status == MPI_STATUS_IGNORE || status == MPI_STATUSES_IGNORE || status == MPI_F_STATUS_IGNORE ||
           status == MPI_F_STATUSES_IGNORE;
}

int allcomm_create_key(MPI_Comm_delete_attr_function *on_delete, int *key) {
    return PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, key, 0);
}
