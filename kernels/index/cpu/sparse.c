// Sparse spaces on the CPU. A task owns a tile, whose sums stay in the first cache while a query's
// postings stream past. Rows that are newer than their tile, or that a narrow filter lists, are
// read whole.
#include "index/cpu/kernels.h"

enum {
    // A task's queries find the postings that they share in the cache.
    QUERIES_PER_TASK = 8,
    PLACES_PER_TASK = 256,
    TERMS_AT_ONCE = 64,
    SIEVE_BITS = 1 << 16,
    WORD_SLOTS = 32,
};

typedef double doubles __attribute__((vector_size(16), aligned(8), may_alias));
typedef float floats __attribute__((vector_size(16)));
typedef int32_t words __attribute__((vector_size(16), aligned(4), may_alias));

static double row_factor(const cg_term *terms, uint64_t count)
{
    double squares = 0;
    for (uint64_t i = 0; i < count; i++)
        squares += (double)terms[i].weight * (double)terms[i].weight;
    return cg_inverse_length(squares);
}

static cg_token_span live_span(const cg_sparse_rows *rows, uint32_t slot)
{
    return slot < rows->slots && cg_is_live(rows->live, slot) ? rows->spans[slot]
                                                              : (cg_token_span){0, 0};
}

// A counting sort. Each bucket is counted two starts on, and filled from one start on.
static void build_tile(void *argument, uint64_t number, unsigned thread)
{
    (void)thread;
    const cg_build_postings *job = argument;
    const cg_sparse_rows rows = job->rows;
    const cg_posting_tile tile = job->tiles[number];
    const uint32_t first = job->numbers[number] * CG_TILE_SLOTS;
    const uint32_t mask = tile.buckets - 1;
    memset(tile.starts, 0, (tile.buckets + (size_t)2) * sizeof *tile.starts);
    for (uint32_t row = 0; row < CG_TILE_SLOTS; row++) {
        const cg_token_span span = live_span(&rows, first + row);
        const cg_term *terms = rows.terms + span.first;
        for (uint64_t i = 0; i < span.count; i++)
            tile.starts[(terms[i].term & mask) + 2] += terms[i].weight != 0;
        if (tile.factors)
            tile.factors[row] = row_factor(terms, span.count);
    }
    for (uint32_t bucket = 0; bucket < tile.buckets; bucket++)
        tile.starts[bucket + 2] += tile.starts[bucket + 1];
    for (uint32_t row = 0; row < CG_TILE_SLOTS; row++) {
        const cg_token_span span = live_span(&rows, first + row);
        const cg_term *terms = rows.terms + span.first;
        for (uint64_t i = 0; i < span.count; i++)
            if (terms[i].weight != 0)
                cg_store_posting(&rows, &tile, tile.starts[(terms[i].term & mask) + 1]++, row,
                                 terms[i]);
    }
}

void cg_cpu_build_postings(const cg_cpu *cpu, const cg_build_postings *job)
{
    cg_workers_run(cpu->workers, job->count, build_tile, (void *)job);
}

// A bit for the low bits of each of a query's terms, which turns most of a row's away.
typedef struct term_sieve {
    uint64_t words[SIEVE_BITS / 64];
} term_sieve;

static double sum_row(const cg_term *asked, uint32_t asked_count, const term_sieve *sieve,
                      const cg_term *terms, uint64_t count)
{
    double sum = CG_EMPTY_SUM;
    for (uint64_t first = 0; first < count; first += TERMS_AT_ONCE) {
        cg_term passed[TERMS_AT_ONCE];
        uint64_t found = 0;
        for (uint64_t i = first; i < cg_min(first + TERMS_AT_ONCE, count); i++) {
            const uint32_t bit = terms[i].term % SIEVE_BITS;
            passed[found] = terms[i];
            found += sieve->words[bit / 64] >> bit % 64 & 1;
        }
        for (uint64_t i = 0; i < found; i++) {
            const double product = (double)cg_weight_of_term(asked, asked_count, passed[i].term) *
                                   (double)passed[i].weight;
            if (product != 0)
                sum += product;
        }
    }
    return sum;
}

static void score_rows(const cg_score_terms *job, uint64_t number, const uint32_t *slots,
                       uint32_t count)
{
    if (!count)
        return;
    const cg_sparse_query query = cg_sparse_queries(job)[number];
    const cg_term *asked = cg_terms_of_query(job, query);
    term_sieve sieve = {{0}};
    for (uint32_t i = 0; i < query.count; i++)
        sieve.words[asked[i].term % SIEVE_BITS / 64] |= (uint64_t)1 << asked[i].term % 64;
    for (uint32_t i = 0; i < count; i++) {
        const cg_token_span span = job->rows.spans[slots[i]];
        const cg_term *terms = span.count ? job->rows.terms + span.first : NULL;
        const double sum = sum_row(asked, query.count, &sieve, terms, span.count);
        const bool scales = job->rows.shape.metric == CG_COSINE && !cg_is_empty_sum(sum);
        float key = cg_sparse_key(sum, query.factor * (scales ? row_factor(terms, span.count) : 1),
                                  job->unmatched_key);
        // Another task may have the same slot.
        __atomic_store(&job->keys[number * job->rows.slots + slots[i]], &key, __ATOMIC_RELAXED);
    }
}

static inline __attribute__((always_inline)) void add_postings(const cg_posting_tile *tile,
                                                               size_t label_bytes,
                                                               const cg_term *asked, uint64_t count,
                                                               double *restrict sums)
{
    const char *labels = tile->labels;
    const float *weights = tile->weights;
    uint32_t begins[TERMS_AT_ONCE];
    uint32_t ends[TERMS_AT_ONCE];
    for (uint64_t i = 0; i < count; i++) {
        const uint32_t *start = tile->starts + (asked[i].term & (tile->buckets - 1));
        begins[i] = start[0];
        ends[i] = start[1];
        __builtin_prefetch(labels + begins[i] * label_bytes);
        __builtin_prefetch(weights + begins[i]);
    }
    for (uint64_t i = 0; i < count; i++) {
        const double weight = (double)asked[i].weight;
        const uint32_t high_bits = asked[i].term & ~(CG_TILE_SLOTS - 1);
#pragma GCC unroll 4
        for (uint64_t place = begins[i], end = ends[i]; place < end; place++) {
            uint32_t label = 0;
            memcpy(&label, labels + place * label_bytes, label_bytes);
            // Another term of the bucket leaves some high bits set.
            const uint32_t row = label ^ high_bits;
            if (__builtin_expect(row < CG_TILE_SLOTS, 1))
                sums[row] += weight * (double)weights[place];
        }
    }
}

// cg_sparse_key for four rows, which is most of the time of a query whose terms are rare.
static void finish_four(const double *sums, const double *factors, double query_factor,
                        float unmatched_key, float *keys)
{
    const doubles *own = (const doubles *)sums;
    doubles low = {query_factor, query_factor};
    doubles high = low;
    if (factors) {
        low *= ((const doubles *)factors)[0];
        high *= ((const doubles *)factors)[1];
    }
    low *= own[0];
    high *= own[1];
    words key = (words)(floats){(float)low[0], (float)low[1], (float)high[0], (float)high[1]};
    // The largest number is one below infinity, and a true comparison is -1.
    key += (key & INT32_MAX) == (int32_t)cg_float_bits(INFINITY);
    const floats halves[] = {(floats)own[0], (floats)own[1]};
    const words empty =
        (words)(floats){halves[0][1], halves[0][3], halves[1][1], halves[1][3]} == INT32_MIN;
    *(words *)keys = (key & ~empty) | ((int32_t)cg_float_bits(unmatched_key) & empty);
}

static void score_postings(const cg_score_terms *job, uint64_t number, const cg_posting_tile *tile,
                           uint32_t first_slot)
{
    const cg_sparse_query query = cg_sparse_queries(job)[number];
    const cg_term *asked = cg_terms_of_query(job, query);
    double sums[CG_TILE_SLOTS];
    const uint64_t rows = cg_min(job->rows.slots - first_slot, CG_TILE_SLOTS);
    // The postings may have rows past the last slot.
    for (uint32_t row = 0; row < CG_TILE_SLOTS; row++)
        sums[row] = CG_EMPTY_SUM;
    for (uint64_t first = 0; tile->buckets && first < query.count; first += TERMS_AT_ONCE) {
        const uint64_t count = cg_min(query.count - first, TERMS_AT_ONCE);
        if (cg_has_short_labels(&job->rows.shape))
            add_postings(tile, sizeof(uint16_t), asked + first, count, sums);
        else
            add_postings(tile, sizeof(uint32_t), asked + first, count, sums);
    }
    float *keys = job->keys + number * job->rows.slots + first_slot;
    const double *factors = tile->factors;
    const float unmatched_key = job->unmatched_key;
    for (uint64_t row = 0; row + 4 <= rows; row += 4)
        finish_four(sums + row, factors ? factors + row : NULL, query.factor, unmatched_key,
                    keys + row);
    for (uint64_t row = cg_round_down(rows, 4); row < rows; row++)
        keys[row] =
            cg_sparse_key(sums[row], query.factor * (factors ? factors[row] : 1), unmatched_key);
}

// Only the stamps of live slots may be read.
static bool may_have_newer(const cg_sparse_rows *rows, uint64_t first, uint64_t version)
{
    if (rows->live[first / WORD_SLOTS] != UINT32_MAX)
        return rows->live[first / WORD_SLOTS];
    uint64_t signs = 0;
#pragma GCC unroll 32
    for (uint64_t i = 0; i < WORD_SLOTS; i++)
        signs |= version - rows->stamps[first + i];
    return signs >> 63;
}

static uint32_t list_newer(const cg_sparse_rows *rows, uint64_t first, uint64_t version,
                           uint32_t *slots)
{
    uint32_t count = 0;
    for (const uint64_t end = cg_min(first + CG_TILE_SLOTS, rows->slots); first < end;
         first += WORD_SLOTS)
        for (uint32_t bits = may_have_newer(rows, first, version) ? rows->live[first / WORD_SLOTS]
                                                                  : 0;
             bits; bits &= bits - 1) {
            slots[count] = (uint32_t)first + (uint32_t)__builtin_ctz(bits);
            count += rows->stamps[slots[count]] > version;
        }
    return count;
}

typedef struct scoring {
    const cg_score_terms *job;
    uint32_t places;
    bool reads_postings;
    uint64_t query_groups;
} scoring;

static void run_task(void *argument, uint64_t task, unsigned thread)
{
    (void)thread;
    const scoring *s = argument;
    const cg_score_terms *job = s->job;
    const uint32_t piece = (uint32_t)(task / s->query_groups);
    uint32_t slots[CG_TILE_SLOTS];
    uint32_t count = 0;
    cg_posting_tile tile = {0};
    if (s->reads_postings) {
        tile = cg_tile_at(job->rows.postings, piece);
        count = list_newer(&job->rows, (uint64_t)piece * CG_TILE_SLOTS, tile.version, slots);
    } else {
        const uint64_t end = cg_min((piece + (uint64_t)1) * PLACES_PER_TASK, s->places);
        for (uint32_t place = piece * PLACES_PER_TASK; place < end; place++)
            if ((slots[count] = cg_scored_slot(job, place)) != CG_NO_SLOT)
                count++;
    }
    const uint64_t first = task % s->query_groups * QUERIES_PER_TASK;
    for (uint64_t query = first; query < cg_min(first + QUERIES_PER_TASK, job->query_count);
         query++) {
        if (s->reads_postings)
            score_postings(job, query, &tile, piece * CG_TILE_SLOTS);
        score_rows(job, query, slots, count);
    }
}

void cg_cpu_score_terms(const cg_cpu *cpu, const cg_score_terms *job)
{
    for (uint32_t query = 0; query < job->query_count; query++)
        job->faults[query] = cg_status_of_query(cg_sparse_queries(job)[query]);
    const uint32_t places = cg_places_in(job->selection, job->rows.slots);
    scoring s = {job, places, cg_postings_pay(job, places),
                 cg_div_ceil(job->query_count, QUERIES_PER_TASK)};
    const uint64_t pieces =
        s.reads_postings ? cg_tiles_for(job->rows.slots) : cg_div_ceil(places, PLACES_PER_TASK);
    cg_workers_run(cpu->workers, pieces * s.query_groups, run_task, &s);
}
