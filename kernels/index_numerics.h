// The index's bound and its encoding, written once for the CPU and the GPU.
//
// Write a row as mean + r and a query as a mean + p, with codes r' and p' for r and p. Then
//     q . row = q . mean + a (mean . r) + p . r,   and   p . r <= p' . r' + |p| |r - r'| + |p - p'|
//     |r'|.
// For cosine both are first scaled to unit length. For L2, a is 1 and the key is
// -|p|^2 - |r|^2 + 2 p . r. Encoding and exact scores are computed in float64, so only the bound's
// own fp32 arithmetic needs an allowance.
#ifndef CG_KERNELS_INDEX_NUMERICS_H
#define CG_KERNELS_INDEX_NUMERICS_H

#include "index_jobs.h"
#include "numerics.h"

#ifdef __CUDACC__
#include "cuda/common.cuh"
#include <cuda_fp16.h>
// A block works on one vector together; on the CPU, one thread does.
#define CG_TEAM static __device__ __forceinline__
#define CG_MEMBER threadIdx.x
#define CG_MEMBERS blockDim.x
#define CG_TEAM_SUM(value) cgrt::block_reduce(value, cgrt::Sum(), 0.0)
#define CG_TEAM_MAX(value) cgrt::block_reduce(value, cgrt::Max(), 0.0F)
#define CG_HALF_VALUE(bits) __half2float(__ushort_as_half(bits))
#define CG_HALF_BITS(value) __half_as_ushort(__float2half_rn(value))
#else
#include "cpu/elements.h"
#define CG_TEAM static inline
#define CG_MEMBER 0U
#define CG_MEMBERS 1U
#define CG_TEAM_SUM(value) (value)
#define CG_TEAM_MAX(value) (value)
#define CG_HALF_VALUE(bits) cg_half_to_float(bits)
#define CG_HALF_BITS(value) cg_float_to_half(value)
#endif

// Sixteen roundings of fp32, relative to each term of the bound, which has fewer.
#define CG_ALLOWANCE 0x1p-20
// Keeps every term of a dot or L2 bound finite in fp32.
#define CG_LONGEST_SQUARED 1.000001e36

// An upper bound on a key, less the query's constant. `dot` is of the two codes.
CG_INLINE float cg_upper_bound(int32_t dot, cg_bound_terms row, cg_bound_terms query)
{
    return fmaf(
        (float)dot * row.scale, query.scale,
        fmaf(query.offset, row.offset, fmaf(query.length, row.error, query.error * row.length)));
}

// The threshold for bounds, once k rows are known to reach `key`. A row that would tie after
// rounding to fp32 must pass too, as must one whose bound underflowed.
CG_INLINE float cg_threshold_for(float key, const cg_query *query)
{
    double gap = (double)key - fabs((double)key) * 0x1p-22 - query->constant;
    return (float)(gap - fabs(gap) * 0x1p-22 - 1e-35);
}

// `sum` is the dot product, or for L2 the squared distance.
CG_INLINE float cg_key(uint32_t metric, double sum, double query_squares, double row_squares)
{
    if (metric != CG_COSINE)
        return (float)(metric == CG_L2 ? -sum : sum);
    double lengths = sqrt(query_squares * row_squares);
    return lengths == 0 ? 0 : (float)(sum / lengths);
}

CG_INLINE bool cg_is_better(cg_hit a, cg_hit b)
{
    return a.key > b.key || (a.key == b.key && a.id < b.id);
}

CG_INLINE uint32_t cg_phase_tiles(const cg_search *job, uint64_t rows)
{
    uint64_t strided =
        (rows + (uint64_t)CG_TILE_ROWS * job->stride - 1) / ((uint64_t)CG_TILE_ROWS * job->stride);
    return (uint32_t)(job->growth ? strided - (strided + job->growth - 1) / job->growth : strided);
}

CG_INLINE uint32_t cg_phase_tile(const cg_search *job, uint32_t number)
{
    return (job->growth ? number + number / (job->growth - 1) + 1 : number) * job->stride;
}

CG_INLINE bool cg_is_searched(const cg_search *job, uint32_t slot, uint64_t rows)
{
    return slot < rows && (!job->allowed_bits || job->allowed_bits[slot / 32] >> slot % 32 & 1);
}

CG_INLINE uint32_t cg_rows_to_score(const cg_search *job, const cg_query *query)
{
    if (query->mode == CG_QUERY_FULL_SCAN)
        return job->allowed ? job->allowed_count : query->rows;
    return query->candidates;
}

CG_INLINE uint32_t cg_slot_to_score(const cg_search *job, uint32_t query, uint32_t number)
{
    if (job->queries[query].mode == CG_QUERY_FILTERED)
        return job->candidates[(uint64_t)query * job->capacity + number].slot;
    return job->allowed ? job->allowed[number] : number;
}

// Writes one of a query's k results; `hit` is NULL for padding.
CG_INLINE void cg_write_result(const cg_search *job, uint32_t query, uint32_t rank,
                               const cg_hit *hit)
{
    float key =
        hit ? hit->key : (job->queries[query].mode == CG_QUERY_NOT_FINITE ? NAN : -INFINITY);
    job->ids[(uint64_t)query * job->k + rank] = hit ? hit->id : CG_NO_ID;
    job->scores[(uint64_t)query * job->k + rank] = job->index.metric == CG_L2 ? 0 - key : key + 0;
}

CG_TEAM float cg_value_at(const void *values, bool half, uint64_t index)
{
    return half ? CG_HALF_VALUE(((const uint16_t *)values)[index]) : ((const float *)values)[index];
}

CG_TEAM const void *cg_stored_row(const cg_index_view *index, uint64_t slot)
{
    return (const char *)index->rows + slot * index->ld * (index->half ? 2 : 4);
}

CG_TEAM uint64_t cg_slot_of(const cg_index_rows *job, uint64_t number)
{
    return job->slots ? job->slots[number] : job->first + number;
}

CG_TEAM cg_row_fault cg_check_row(const cg_index_rows *job, uint64_t number)
{
    double squares = 0;
    float largest = 0;
    for (uint32_t k = CG_MEMBER; k < job->index.dim; k += CG_MEMBERS) {
        float value = job->vectors[number * job->vector_ld + k];
        squares += (double)value * (double)value;
        largest = fabsf(value) > largest ? fabsf(value) : largest;
    }
    squares = CG_TEAM_SUM(squares);
    largest = CG_TEAM_MAX(largest);
    if (!(squares <= DBL_MAX))
        return CG_ROW_NOT_FINITE;
    if (job->index.half && largest >= 65520)
        return CG_ROW_PAST_HALF;
    return job->index.metric != CG_COSINE && squares > CG_LONGEST_SQUARED ? CG_ROW_TOO_LONG
                                                                          : CG_ROW_FINE;
}

CG_TEAM void cg_store_row(const cg_index_rows *job, uint64_t number)
{
    const cg_index_view *index = &job->index;
    uint64_t slot = cg_slot_of(job, number);
    for (uint32_t k = CG_MEMBER; k < index->ld; k += CG_MEMBERS) {
        float value = k < index->dim ? job->vectors[number * job->vector_ld + k] : 0;
        if (index->half)
            ((uint16_t *)index->rows)[slot * index->ld + k] = CG_HALF_BITS(value);
        else
            ((float *)index->rows)[slot * index->ld + k] = value;
    }
    if (CG_MEMBER == 0)
        index->ids[slot] = job->ids[number];
}

CG_TEAM void cg_fetch_row(const cg_index_rows *job, uint64_t number)
{
    const void *row = cg_stored_row(&job->index, cg_slot_of(job, number));
    for (uint32_t k = CG_MEMBER; k < job->index.dim; k += CG_MEMBERS)
        job->vectors[number * job->vector_ld + k] = cg_value_at(row, job->index.half, k);
}

// What takes a vector to the length that its metric compares it at.
CG_TEAM double cg_unit_factor(const cg_index_view *index, const void *values, bool half)
{
    if (index->metric != CG_COSINE)
        return 1;
    double squares = 0;
    for (uint32_t k = CG_MEMBER; k < index->dim; k += CG_MEMBERS)
        squares += (double)cg_value_at(values, half, k) * (double)cg_value_at(values, half, k);
    squares = CG_TEAM_SUM(squares);
    return squares == 0 ? 0 : 1 / sqrt(squares);
}

// Where the code of one vector goes. Each backend has its own layouts.
typedef struct cg_code_place {
    int8_t *start;
    // The bytes from each CG_CODE_CHUNK columns to the next.
    uint64_t chunk_step;
    // Within those: from each 64 columns, each 16 and each 4 to the next; then what to XOR in.
    uint32_t steps[3];
    uint32_t swizzle;
    // XORed into each four codes.
    uint32_t flip;
} cg_code_place;

typedef struct cg_encoding {
    float scale;
    double length;
    double error;
    double along_mean;
    int32_t code_sum;
} cg_encoding;

// Encodes values x factor - mean x share.
CG_TEAM cg_encoding cg_encode(const cg_index_view *index, const void *values, bool half,
                              double factor, double share, cg_code_place place)
{
#define CG_REST(k) ((double)cg_value_at(values, half, k) * factor - (double)index->mean[k] * share)
    float largest = 0;
    for (uint32_t k = CG_MEMBER; k < index->dim; k += CG_MEMBERS) {
        float magnitude = (float)fabs(CG_REST(k));
        // So that a query with a NaN gets codes of zero, as one with an infinity does.
        magnitude = magnitude <= FLT_MAX ? magnitude : INFINITY;
        largest = magnitude > largest ? magnitude : largest;
    }
    const float scale = CG_TEAM_MAX(largest) / 127;
    // A scale that is not normal would be too coarse to keep the codes in range.
    const double inverse = scale >= FLT_MIN && scale <= FLT_MAX ? 1 / (double)scale : 0;
    double squares = 0;
    double error = 0;
    double along_mean = 0;
    double code_sum = 0;
    for (uint32_t first = CG_MEMBER * 4; first < index->code_ld; first += CG_MEMBERS * 4) {
        uint32_t four = 0;
        for (uint32_t k = first; k < first + 4 && k < index->dim; k++) {
            double rest = CG_REST(k);
            double code = inverse == 0 ? 0 : rest * inverse + 0x1.8p52 - 0x1.8p52;
            four |= ((uint32_t)(int32_t)code & 0xFFU) << (k - first) * 8;
            squares += rest * rest;
            error += (rest - code * (double)scale) * (rest - code * (double)scale);
            along_mean += rest * (double)index->mean[k];
            code_sum += code;
        }
        uint32_t within = first / 64 % 2 * place.steps[0] + first / 16 % 4 * place.steps[1] +
                          first / 4 % 4 * place.steps[2];
        *(uint32_t *)(place.start + first / CG_CODE_CHUNK * place.chunk_step +
                      (within ^ place.swizzle)) = four ^ place.flip;
    }
#undef CG_REST
    cg_encoding result = {scale, sqrt(CG_TEAM_SUM(squares)), sqrt(CG_TEAM_SUM(error)),
                          CG_TEAM_SUM(along_mean), (int32_t)CG_TEAM_SUM(code_sum)};
    return result;
}

CG_TEAM float cg_rounded_up(double value)
{
    return (float)(value * (1 + CG_ALLOWANCE) + (double)FLT_MIN);
}

CG_TEAM void cg_encode_row(const cg_index_view *index, uint64_t slot, cg_code_place place)
{
    const void *row = cg_stored_row(index, slot);
    cg_encoding code =
        cg_encode(index, row, index->half, cg_unit_factor(index, row, index->half), 1, place);
    double offset =
        index->metric == CG_L2 ? -code.length * code.length * (1 - CG_ALLOWANCE) : code.along_mean;
    cg_bound_terms terms = {code.scale, (float)offset, cg_rounded_up(code.error),
                            cg_rounded_up(code.length + code.error)};
    if (CG_MEMBER == 0)
        index->terms[slot] = terms;
}

CG_TEAM void cg_encode_query(const cg_search *job, uint32_t number, cg_code_place place)
{
    const cg_index_view *index = &job->index;
    const float *source = job->source + number * job->source_ld;
    float *values = job->values + (uint64_t)number * index->ld;
    double squares = 0;
    double along_mean = 0;
    double mean_squares = 0;
    for (uint32_t k = CG_MEMBER; k < index->ld; k += CG_MEMBERS) {
        double value = values[k] = k < index->dim ? source[k] : 0;
        squares += value * value;
        along_mean += value * (double)index->mean[k];
        mean_squares += (double)index->mean[k] * (double)index->mean[k];
    }
    squares = CG_TEAM_SUM(squares);
    mean_squares = CG_TEAM_SUM(mean_squares);
    const bool l2 = index->metric == CG_L2;
    const double factor = index->metric != CG_COSINE ? 1 : (squares == 0 ? 0 : 1 / sqrt(squares));
    along_mean = CG_TEAM_SUM(along_mean) * factor;
    // Any share gives a true bound; the projection gives the tightest.
    const float share =
        l2 ? 1
           : (fabs(along_mean) < 0x1p30 * mean_squares ? (float)(along_mean / mean_squares) : 0);
    const cg_encoding code = cg_encode(index, values, false, factor, (double)share, place);
    if (CG_MEMBER != 0)
        return;

    cg_query *query = &job->queries[number];
    const double twice = l2 ? 2 : 1;
    const double rounding = CG_ALLOWANCE * (code.length + code.error +
                                            (l2 ? 0 : fabs((double)share) * sqrt(mean_squares)));
    const cg_bound_terms terms = {(float)twice * code.scale, share,
                                  cg_rounded_up(twice * (code.error + rounding)),
                                  cg_rounded_up(twice * code.length)};
    query->terms = terms;
    // The small additions cover float64's own rounding.
    query->constant = l2 ? -code.length * code.length * (1 - 1e-10)
                         : along_mean + 1e-10 * sqrt(squares * mean_squares) * factor;
    query->squares = squares;
    query->code_sum = code.code_sum;
    query->mode = job->unfiltered || squares * factor * factor > CG_LONGEST_SQUARED
                      ? CG_QUERY_FULL_SCAN
                      : CG_QUERY_FILTERED;
    if (!(squares <= DBL_MAX))
        query->mode = CG_QUERY_NOT_FINITE;
    query->threshold = query->mode == CG_QUERY_FILTERED ? -INFINITY : NAN;
    query->rows = index->header->count;
    // The first phase fills its candidates in place, one for each row of its tiles.
    query->candidates =
        query->mode == CG_QUERY_FILTERED ? cg_phase_tiles(job, query->rows) * CG_TILE_ROWS : 0;
    query->hits = 0;
}

// The mean is taken over evenly spread slots.
CG_INLINE uint64_t cg_sample_size(uint64_t rows)
{
    return rows < CG_CENTRE_SAMPLE ? rows : CG_CENTRE_SAMPLE;
}

CG_TEAM const void *cg_sample_row(const cg_index_rows *job, uint64_t number)
{
    return cg_stored_row(&job->index, number * job->count / cg_sample_size(job->count));
}

#endif
