// Stands in for cuSPARSE when the GPU benchmark is rehearsed. It is compiled against NVIDIA's own
// header, so a wrong constant or argument in the benchmark's calls gives an error or a wrong x.
#define __CUDA_FP16_H__  // Unused here, and it needs another package.
struct __half;
#include <cusparse.h>

struct cusparseContext {};
struct cusparseSpMatDescr {
    int64_t n;
    const int *indptr, *indices;
    const double *data;
    bool lower;
};
struct cusparseDnMatDescr {
    int64_t columns, row_step, column_step;
    double *values;
};
struct cusparseDnVecDescr : cusparseDnMatDescr {};
struct cusparseSpSVDescr {
    bool analysed;
    const double *values;  // In place of the matrix's own.
};
struct cusparseSpSMDescr : cusparseSpSVDescr {};

static cusparseStatus_t valid(bool condition) {
    return condition ? CUSPARSE_STATUS_SUCCESS : CUSPARSE_STATUS_INVALID_VALUE;
}

cusparseStatus_t cusparseCreate(cusparseHandle_t *handle) {
    return valid(*handle = new cusparseContext);
}

cusparseStatus_t cusparseCreateCsr(cusparseSpMatDescr_t *A, int64_t rows, int64_t columns,
                                   int64_t stored, void *indptr, void *indices, void *data,
                                   cusparseIndexType_t first, cusparseIndexType_t second,
                                   cusparseIndexBase_t base, cudaDataType type) {
    *A = new cusparseSpMatDescr{rows, (int *)indptr, (int *)indices, (double *)data, true};
    return valid(rows == columns && stored == (*A)->indptr[rows] && first == CUSPARSE_INDEX_32I &&
                 second == first && base == CUSPARSE_INDEX_BASE_ZERO && type == CUDA_R_64F);
}

cusparseStatus_t cusparseSpMatSetAttribute(cusparseSpMatDescr_t A, cusparseSpMatAttribute_t name,
                                           void *value, size_t size) {
    if (name == CUSPARSE_SPMAT_DIAG_TYPE)
        return valid(*(int *)value == CUSPARSE_DIAG_TYPE_NON_UNIT);
    A->lower = *(int *)value == CUSPARSE_FILL_MODE_LOWER;
    return valid(name == CUSPARSE_SPMAT_FILL_MODE && size == sizeof(cusparseFillMode_t));
}

cusparseStatus_t cusparseCreateDnVec(cusparseDnVecDescr_t *x, int64_t, void *values,
                                     cudaDataType type) {
    *x = new cusparseDnVecDescr{{1, 1, 0, (double *)values}};
    return valid(type == CUDA_R_64F);
}

cusparseStatus_t cusparseCreateDnMat(cusparseDnMatDescr_t *x, int64_t, int64_t k, int64_t step,
                                     void *values, cudaDataType type, cusparseOrder_t order) {
    const bool by_rows = order == CUSPARSE_ORDER_ROW;
    *x = new cusparseDnMatDescr{k, by_rows ? step : 1, by_rows ? 1 : step, (double *)values};
    return valid(type == CUDA_R_64F && (by_rows || order == CUSPARSE_ORDER_COL));
}

static void substitute(const cusparseSpMatDescr &A, double alpha, const cusparseDnMatDescr &b,
                       const cusparseDnMatDescr &x) {
    for (int64_t j = 0; j < b.columns; ++j)
        for (int64_t turn = 0; turn < A.n; ++turn) {
            const int64_t i = A.lower ? turn : A.n - 1 - turn;
            double *const column = x.values + j * x.column_step, diagonal = 0;
            double total = alpha * b.values[i * b.row_step + j * b.column_step];
            for (int at = A.indptr[i]; at < A.indptr[i + 1]; ++at)
                if (A.indices[at] == i) diagonal = A.data[at];
                else total -= A.data[at] * column[A.indices[at] * x.row_step];
            column[i * x.row_step] = total / diagonal;
        }
}

#define PARAMETERS(Kind, Dense, ...)                                                               \
    cusparseHandle_t, __VA_ARGS__, const void *alpha, cusparseConstSpMatDescr_t A,                 \
        cusparseConst##Dense##Descr_t b, cusparse##Dense##Descr_t x, cudaDataType type,            \
        cusparse##Kind##Alg_t, cusparse##Kind##Descr_t state
#define SOLVER(Kind, ...)                                                                          \
    cusparseStatus_t cusparse##Kind##_createDescr(cusparse##Kind##Descr_t *state) {                \
        return valid(*state = new cusparse##Kind##Descr{});                                        \
    }                                                                                              \
    cusparseStatus_t cusparse##Kind##_bufferSize(PARAMETERS(Kind, __VA_ARGS__), size_t *size) {    \
        return valid(*size = 64);                                                                  \
    }                                                                                              \
    cusparseStatus_t cusparse##Kind##_analysis(PARAMETERS(Kind, __VA_ARGS__), void *buffer) {      \
        return valid(state->analysed = buffer);                                                    \
    }                                                                                              \
    cusparseStatus_t cusparse##Kind##_solve(PARAMETERS(Kind, __VA_ARGS__)) {                       \
        cusparseSpMatDescr current = *A;                                                           \
        if (state->values) current.data = state->values;                                           \
        substitute(current, *(const double *)alpha, *b, *x);                                       \
        return valid(state->analysed && op == CUSPARSE_OPERATION_NON_TRANSPOSE &&                  \
                     type == CUDA_R_64F);                                                          \
    }
SOLVER(SpSV, DnVec, cusparseOperation_t op)
SOLVER(SpSM, DnMat, cusparseOperation_t op, cusparseOperation_t)

cusparseStatus_t cusparseSpSV_updateMatrix(cusparseHandle_t, cusparseSpSVDescr_t state,
                                           void *values, cusparseSpSVUpdate_t part) {
    state->values = (const double *)values;
    return valid(state->analysed && part == CUSPARSE_SPSV_UPDATE_GENERAL);
}
