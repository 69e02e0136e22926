// Stands in for cuSPARSE when the GPU benchmark is rehearsed. It is compiled against NVIDIA's own
// header, so a wrong constant or argument in the benchmark's calls gives an error or a wrong x.
#define __CUDA_FP16_H__  // Unused here, and it needs another package.
struct __half;
#define DISABLE_CUSPARSE_DEPRECATED
#include <cusparse.h>

#include <algorithm>
#include <cmath>
#include <vector>

struct cusparseContext {};
struct cusparseSpMatDescr {
    int64_t n;
    const int *indptr, *indices;
    const double *data;
    bool lower, unit;
};
struct cusparseDnMatDescr {
    int64_t columns, row_step, column_step;
    double *values;
};
struct cusparseDnVecDescr : cusparseDnMatDescr {};
struct cusparseSpSVDescr {
    bool analysed;
    std::vector<double> values;  // As they were when it was analysed or updated.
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
    if (name == CUSPARSE_SPMAT_DIAG_TYPE) A->unit = *(int *)value == CUSPARSE_DIAG_TYPE_UNIT;
    if (name == CUSPARSE_SPMAT_FILL_MODE) A->lower = *(int *)value == CUSPARSE_FILL_MODE_LOWER;
    return valid(size == sizeof(cusparseFillMode_t));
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

cusparseStatus_t cusparseDnVecSetValues(cusparseDnVecDescr_t x, void *values) {
    return valid(x->values = (double *)values);
}

cusparseStatus_t cusparseDnMatSetValues(cusparseDnMatDescr_t x, void *values) {
    return valid(x->values = (double *)values);
}

// Entries of the other triangle are ignored. For the transpose, each row is taken as a column.
static void substitute(const cusparseSpMatDescr &A, const double *data, bool transpose,
                       double alpha, const cusparseDnMatDescr &b, const cusparseDnMatDescr &x) {
    for (int64_t j = 0; j < b.columns; ++j) {
        const auto own = [&](int64_t i) -> double & {
            return x.values[i * x.row_step + j * x.column_step];
        };
        for (int64_t i = 0; i < A.n; ++i)
            own(i) = alpha * b.values[i * b.row_step + j * b.column_step];
        for (int64_t turn = 0; turn < A.n; ++turn) {
            const int64_t i = A.lower != transpose ? turn : A.n - 1 - turn;
            const auto others = [&](auto use) {
                for (int at = A.indptr[i]; at < A.indptr[i + 1]; ++at)
                    if (A.lower ? A.indices[at] < i : A.indices[at] > i)
                        use(data[at], A.indices[at]);
            };
            if (!transpose) others([&](double a, int other) { own(i) -= a * own(other); });
            const int *const row = A.indices + A.indptr[i], *const end =
                                                                A.indices + A.indptr[i + 1];
            if (!A.unit) own(i) /= data[std::find(row, end, i) - A.indices];
            if (transpose) others([&](double a, int other) { own(other) -= a * own(i); });
        }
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
        state->values.assign(A->data, A->data + A->indptr[A->n]);                                  \
        return valid(state->analysed = buffer);                                                    \
    }                                                                                              \
    cusparseStatus_t cusparse##Kind##_solve(PARAMETERS(Kind, __VA_ARGS__)) {                       \
        const bool transpose = op == CUSPARSE_OPERATION_TRANSPOSE;                                 \
        substitute(*A, state->values.data(), transpose, *(const double *)alpha, *b, *x);           \
        return valid(state->analysed && type == CUDA_R_64F);                                       \
    }
SOLVER(SpSV, DnVec, cusparseOperation_t op)
SOLVER(SpSM, DnMat, cusparseOperation_t op, cusparseOperation_t)

cusparseStatus_t cusparseSpSV_updateMatrix(cusparseHandle_t, cusparseSpSVDescr_t state,
                                           void *values, cusparseSpSVUpdate_t part) {
    std::copy_n((const double *)values, state->values.size(), state->values.begin());
    return valid(state->analysed && part == CUSPARSE_SPSV_UPDATE_GENERAL);
}

struct cusparseMatDescr {};
struct Factorisation {
    bool analysed;
    int zero_pivot;
};
struct csric02Info : Factorisation {};
struct csrilu02Info : Factorisation {};

cusparseStatus_t cusparseCreateMatDescr(cusparseMatDescr_t *description) {
    return valid(*description = new cusparseMatDescr);
}

// In place, on sorted rows with a full diagonal: a[i, j] -= sum_k l[i, k] u[k, j]. Cholesky's u is
// the transpose of l, and it leaves the upper triangle alone. Returns the first bad pivot, or -1.
static int factorise(bool cholesky, int n, double *a, const int *indptr, const int *indices) {
    const auto entry = [&](int i, int j) {
        const int *const end = indices + indptr[i + 1];
        const int *const found = std::lower_bound(indices + indptr[i], end, j);
        return found < end && *found == j ? a[found - indices] : 0.0;
    };
    for (int i = 0; i < n; ++i)
        for (int at = indptr[i]; at < indptr[i + 1] && !(cholesky && indices[at] > i); ++at) {
            const int j = indices[at];
            for (int k = indptr[i]; indices[k] < std::min(i, j); ++k)
                a[at] -= a[k] * (cholesky ? entry(j, indices[k]) : entry(indices[k], j));
            if (j < i) a[at] /= entry(j, j);
            if (j == i && cholesky) a[at] = std::sqrt(a[at]);
            if (j == i && !(std::abs(a[at]) > 0)) return i;
        }
    return -1;
}

#define MATRIX(name, Value)                                                                        \
    cusparseHandle_t, int n, int stored, const cusparseMatDescr_t, Value *a, const int *indptr,    \
        const int *indices, name##Info_t info
#define FACTORISER(name, Name, cholesky)                                                           \
    cusparseStatus_t cusparseCreate##Name##Info(name##Info_t *info) {                              \
        return valid(*info = new name##Info{});                                                    \
    }                                                                                              \
    cusparseStatus_t cusparseD##name##_bufferSize(MATRIX(name, double), int *size) {               \
        return valid(*size = 64);                                                                  \
    }                                                                                              \
    cusparseStatus_t cusparseD##name##_analysis(MATRIX(name, const double), cusparseSolvePolicy_t, \
                                                void *buffer) {                                    \
        return valid((info->analysed = buffer) && stored == indptr[n]);                            \
    }                                                                                              \
    cusparseStatus_t cusparseD##name(MATRIX(name, double), cusparseSolvePolicy_t policy, void *) { \
        info->zero_pivot = factorise(cholesky, n, a, indptr, indices);                             \
        return valid(info->analysed && policy == CUSPARSE_SOLVE_POLICY_USE_LEVEL);                 \
    }                                                                                              \
    cusparseStatus_t cusparseX##name##_zeroPivot(cusparseHandle_t, name##Info_t info, int *row) {  \
        return (*row = info->zero_pivot) < 0 ? CUSPARSE_STATUS_SUCCESS                             \
                                             : CUSPARSE_STATUS_ZERO_PIVOT;                         \
    }
FACTORISER(csric02, Csric02, true)
FACTORISER(csrilu02, Csrilu02, false)
