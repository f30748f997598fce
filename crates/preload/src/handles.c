/* This exports what mpi.h has only as macros. handles.rs, datatypes.rs and decode.rs declare the other side. */

#include <mpi.h>
#include <stdbool.h>

/* build/main.rs looks for these names. */
#ifdef OPEN_MPI
#include <mpi-ext.h>
typedef int allcomm_cfg_open_mpi;
#endif
#if MPI_VERSION >= 4
typedef int allcomm_cfg_large_counts;
#endif

/* In the order of `Category` in handles.rs. */
enum category { SIGNED, UNSIGNED, REAL, COMPLEX, LOGICAL, BYTE, REAL_AND_INT, SIGNED_AND_INT, TWO_REALS };

/* Calls `add` for each predefined type, the commonest first. An optional type that this MPI lacks is missing or null. */
void allcomm_each_type(void (*add)(void *, MPI_Datatype, int), void *to) {
    add(to, MPI_DOUBLE, REAL);
    add(to, MPI_INT, SIGNED);
    add(to, MPI_DOUBLE_PRECISION, REAL);
    add(to, MPI_INTEGER, SIGNED);
    add(to, MPI_FLOAT, REAL);
    add(to, MPI_REAL, REAL);
    add(to, MPI_BYTE, BYTE);
    add(to, MPI_LOGICAL, LOGICAL);
    add(to, MPI_C_BOOL, LOGICAL);
    add(to, MPI_LONG, SIGNED);
    add(to, MPI_LONG_LONG, SIGNED);
    add(to, MPI_SHORT, SIGNED);
    add(to, MPI_SIGNED_CHAR, SIGNED);
    add(to, MPI_UNSIGNED, UNSIGNED);
    add(to, MPI_UNSIGNED_LONG, UNSIGNED);
    add(to, MPI_UNSIGNED_LONG_LONG, UNSIGNED);
    add(to, MPI_UNSIGNED_SHORT, UNSIGNED);
    add(to, MPI_UNSIGNED_CHAR, UNSIGNED);
    add(to, MPI_INT8_T, SIGNED);
    add(to, MPI_INT16_T, SIGNED);
    add(to, MPI_INT32_T, SIGNED);
    add(to, MPI_INT64_T, SIGNED);
    add(to, MPI_UINT8_T, UNSIGNED);
    add(to, MPI_UINT16_T, UNSIGNED);
    add(to, MPI_UINT32_T, UNSIGNED);
    add(to, MPI_UINT64_T, UNSIGNED);
    add(to, MPI_AINT, SIGNED);
    add(to, MPI_OFFSET, SIGNED);
    add(to, MPI_COUNT, SIGNED);
    add(to, MPI_CXX_BOOL, LOGICAL);
    add(to, MPI_C_FLOAT_COMPLEX, COMPLEX);
    add(to, MPI_C_DOUBLE_COMPLEX, COMPLEX);
    add(to, MPI_COMPLEX, COMPLEX);
    add(to, MPI_CXX_FLOAT_COMPLEX, COMPLEX);
    add(to, MPI_CXX_DOUBLE_COMPLEX, COMPLEX);
    add(to, MPI_DOUBLE_COMPLEX, COMPLEX);
    add(to, MPI_DOUBLE_INT, REAL_AND_INT);
    add(to, MPI_FLOAT_INT, REAL_AND_INT);
    add(to, MPI_LONG_INT, SIGNED_AND_INT);
    add(to, MPI_2INT, SIGNED_AND_INT);
    add(to, MPI_2INTEGER, SIGNED_AND_INT);
    add(to, MPI_2DOUBLE_PRECISION, TWO_REALS);
    add(to, MPI_2REAL, TWO_REALS);
#if defined(MPI_INTEGER1) && defined(MPI_INTEGER2) && defined(MPI_INTEGER4) && defined(MPI_INTEGER8)
    add(to, MPI_INTEGER1, SIGNED);
    add(to, MPI_INTEGER2, SIGNED);
    add(to, MPI_INTEGER4, SIGNED);
    add(to, MPI_INTEGER8, SIGNED);
#endif
#if defined(MPI_REAL4) && defined(MPI_REAL8) && defined(MPI_COMPLEX8) && defined(MPI_COMPLEX16)
    add(to, MPI_REAL4, REAL);
    add(to, MPI_REAL8, REAL);
    add(to, MPI_COMPLEX8, COMPLEX);
    add(to, MPI_COMPLEX16, COMPLEX);
#endif
}

/* In the order of `OPERATORS` in handles.rs. */
const MPI_Op allcomm_operators[12] = {MPI_SUM,  MPI_MAX,  MPI_MIN, MPI_PROD, MPI_BAND,   MPI_BOR,
                                      MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MAXLOC, MPI_MINLOC};

const void *const allcomm_in_place = MPI_IN_PLACE;
const int allcomm_root = MPI_ROOT;
const int allcomm_cartesian = MPI_CART;
const int allcomm_graph = MPI_GRAPH;
const int allcomm_distributed_graph = MPI_DIST_GRAPH;
const int allcomm_order_c = MPI_ORDER_C;
const int allcomm_distribute_block = MPI_DISTRIBUTE_BLOCK;
const int allcomm_distribute_cyclic = MPI_DISTRIBUTE_CYCLIC;
const int allcomm_default_argument = MPI_DISTRIBUTE_DFLT_DARG;

/* In the order of `Combiner` in datatypes.rs. */
enum combiner {
    PREDEFINED, SAME, CONTIGUOUS, VECTOR, HVECTOR, INDEXED, HINDEXED, INDEXED_BLOCK, HINDEXED_BLOCK, STRUCT, SUBARRAY, DARRAY
};

/* Fortran's parameterised types count as predefined. */
enum combiner allcomm_combiner(int combiner) {
    switch (combiner) {
    case MPI_COMBINER_DUP: return SAME;
    case MPI_COMBINER_RESIZED: return SAME;
    case MPI_COMBINER_CONTIGUOUS: return CONTIGUOUS;
    case MPI_COMBINER_VECTOR: return VECTOR;
    case MPI_COMBINER_HVECTOR: return HVECTOR;
    case MPI_COMBINER_INDEXED: return INDEXED;
    case MPI_COMBINER_HINDEXED: return HINDEXED;
    case MPI_COMBINER_INDEXED_BLOCK: return INDEXED_BLOCK;
    case MPI_COMBINER_HINDEXED_BLOCK: return HINDEXED_BLOCK;
    case MPI_COMBINER_STRUCT: return STRUCT;
    case MPI_COMBINER_SUBARRAY: return SUBARRAY;
    case MPI_COMBINER_DARRAY: return DARRAY;
    default: return PREDEFINED;
    }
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

int allcomm_create_type_key(MPI_Type_delete_attr_function *on_delete, int *key) {
    return PMPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, on_delete, key, 0);
}
