#include "index/cpu/best.h"

#include "core/util.h"

// Many hits are dealt into buckets of keys, which takes no branch that cannot be predicted.
enum { MANY_HITS = 24, MOST_BUCKETS = 2048, LARGEST_PLAIN_BUCKET = 24, MOST_DEALS = 4 };

// Puts `hit` in this place of a heap that has the worst on top, or below it.
static void sink(cg_hit *hits, size_t count, size_t place, cg_hit hit)
{
    for (size_t child = 2 * place + 1; child < count; child = 2 * place + 1) {
        const size_t other = child + (child + 1 < count);
        // Which child is worse cannot be predicted, so only a tie takes a branch.
        if (__builtin_expect(hits[child].key == hits[other].key, 0))
            child += hits[child].id < hits[other].id;
        else
            child += hits[child].key > hits[other].key;
        if (!cg_is_better(hit, hits[child]))
            break;
        hits[place] = hits[child];
        place = child;
    }
    hits[place] = hit;
}

static void make_heap(cg_hit *hits, size_t count)
{
    for (size_t place = count / 2; place-- > 0;)
        sink(hits, count, place, hits[place]);
}

static void swap(cg_hit *a, cg_hit *b)
{
    const cg_hit first = *a;
    *a = *b;
    *b = first;
}

// Moves the hit of this rank to its place, behind the better ones, and then to the front.
static void select_rank(cg_hit *hits, uint32_t count, uint32_t rank)
{
    uint64_t seed = count;
    for (uint32_t first = 0, last = count - 1; first < last;) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        swap(&hits[first + (seed >> 33) % (last - first + 1)], &hits[last]);
        const cg_hit pivot = hits[last];
        uint32_t place = first;
        for (uint32_t i = first; i < last; i++) {
            const bool better =
                (hits[i].key > pivot.key) | ((hits[i].key == pivot.key) & (hits[i].id < pivot.id));
            swap(&hits[i], &hits[place]);
            place += better;
        }
        swap(&hits[place], &hits[last]);
        if (place == rank)
            break;
        if (place < rank)
            first = place + 1;
        else
            last = place - 1;
    }
    swap(&hits[0], &hits[rank]);
}

// Buckets of equal width, from the best key down.
typedef struct buckets {
    float best_key;
    float per_key;
    // 0 if the keys are all equal, or too far apart.
    uint32_t count;
    uint32_t sizes[MOST_BUCKETS];
} buckets;

static uint32_t bucket_of(float best_key, float per_key, cg_hit hit)
{
    return (uint32_t)(int32_t)((best_key - hit.key) * per_key);
}

static void fill_buckets(const cg_hit *hits, uint32_t count, uint64_t bucket_count, buckets *b)
{
    enum { CHAINS = 4 };
    float highs[CHAINS];
    float lows[CHAINS];
    for (uint32_t chain = 0; chain < CHAINS; chain++)
        highs[chain] = lows[chain] = hits[count - 1 - chain].key;
    for (const cg_hit *hit = hits; hit + CHAINS <= hits + count; hit += CHAINS)
#pragma GCC unroll 4
        for (uint32_t chain = 0; chain < CHAINS; chain++) {
            highs[chain] = hit[chain].key > highs[chain] ? hit[chain].key : highs[chain];
            lows[chain] = hit[chain].key < lows[chain] ? hit[chain].key : lows[chain];
        }
    float high = highs[0];
    float low = lows[0];
    for (uint32_t chain = 1; chain < CHAINS; chain++) {
        high = highs[chain] > high ? highs[chain] : high;
        low = lows[chain] < low ? lows[chain] : low;
    }
    bucket_count = cg_min(bucket_count, MOST_BUCKETS);
    const float per_key = b->per_key = (float)(bucket_count - 1) / (high - low);
    b->best_key = high;
    b->count = isnormal(per_key) ? (uint32_t)bucket_count : 0;
    memset(b->sizes, 0, b->count * sizeof *b->sizes);
    for (uint32_t i = 0; i < (b->count ? count : 0); i++)
        b->sizes[bucket_of(high, per_key, hits[i])]++;
}

// Drops the buckets behind that of the hit of this rank, and moves its bucket to the end. Returns
// where that bucket starts.
static uint32_t drop_buckets(cg_hit *hits, uint32_t *count, uint32_t rank)
{
    buckets b;
    fill_buckets(hits, *count, *count / 2, &b);
    if (!b.count)
        return 0;
    uint32_t last = 0;
    uint32_t better = 0;
    while (better + b.sizes[last] <= rank)
        better += b.sizes[last++];
    uint32_t kept = 0;
    for (uint32_t i = 0, all = *count; i < all; i++) {
        const cg_hit hit = hits[i];
        hits[kept] = hit;
        kept += bucket_of(b.best_key, b.per_key, hit) <= last;
    }
    *count = kept;
    for (uint32_t i = 0; kept > better; i++)
        while (kept > better && bucket_of(b.best_key, b.per_key, hits[i]) == last)
            swap(&hits[i], &hits[--kept]);
    return better;
}

void cg_best_trim(cg_best *best)
{
    if (best->count <= best->wanted)
        return;
    const uint32_t rank = best->wanted - 1;
    const uint32_t better =
        best->count < MANY_HITS ? 0 : drop_buckets(best->hits, &best->count, rank);
    select_rank(best->hits + better, best->count - better, rank - better);
    swap(&best->hits[0], &best->hits[better]);
    best->count = best->wanted;
}

void cg_best_offer(cg_best *best, cg_hit hit)
{
    cg_hit *hits = best->hits;
    if (cg_best_is_full(best) && !cg_is_better(hit, hits[0]))
        return;
    if (best->count == best->room) {
        sink(hits, best->count, 0, hit);
        return;
    }
    hits[best->count++] = hit;
    if (best->room == best->wanted) {
        if (best->count == best->wanted)
            make_heap(hits, best->count);
    } else if (best->count == best->room) {
        cg_best_trim(best);
    } else if (best->count == best->wanted) {
        cg_hit *worst = hits;
        for (cg_hit *other = hits + 1; other < hits + best->count; other++)
            if (cg_is_better(*worst, *other))
                worst = other;
        swap(hits, worst);
    }
}

void cg_best_offer_rows(cg_best *best, const uint64_t *ids, const uint32_t *slots,
                        const float *keys, uint32_t count)
{
    cg_hit *hits = best->hits;
    for (uint32_t i = 0; i < count;) {
        // Hits that neither fill the list nor its room are only piled up.
        const bool is_full = cg_best_is_full(best);
        const uint32_t limit = is_full ? best->room : best->wanted;
        const uint32_t end = (uint32_t)cg_min(count, i + limit - cg_min(best->count + 1, limit));
        cg_hit *next = hits + best->count;
        for (; i < end; i++) {
            *next = (cg_hit){ids ? ids[slots[i]] : slots[i], keys[i], 0};
            next += !is_full || cg_is_better(*next, hits[0]);
        }
        best->count = (uint32_t)(next - hits);
        if (i < count) {
            cg_best_offer(best, (cg_hit){ids ? ids[slots[i]] : slots[i], keys[i], 0});
            i++;
        }
    }
}

static void sort_by_heap(cg_hit *hits, uint32_t count)
{
    make_heap(hits, count);
    while (count > 1) {
        const cg_hit last = hits[--count];
        hits[count] = hits[0];
        sink(hits, count, 0, last);
    }
}

static void insert_in_order(const cg_hit *from, cg_hit *to, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        const cg_hit hit = from[i];
        uint32_t place = i;
        for (; place && cg_is_better(hit, to[place - 1]); place--)
            to[place] = to[place - 1];
        to[place] = hit;
    }
}

// NOLINTNEXTLINE(misc-no-recursion): MOST_DEALS deep
static void sort_by_buckets(cg_hit *hits, cg_hit *spare, uint32_t count, uint32_t wanted, int deals)
{
    if (count <= LARGEST_PLAIN_BUCKET) {
        insert_in_order(hits, hits, count);
        return;
    }
    buckets b;
    b.count = 0;
    if (deals < MOST_DEALS)
        fill_buckets(hits, count, count > MOST_BUCKETS ? count / 128 : 3 * count, &b);
    if (!b.count) {
        sort_by_heap(hits, count);
        return;
    }
    // Sizes become starts, and then ends. The buckets that are not wanted overwrite each other.
    uint32_t used = 0;
    uint32_t kept = 0;
    bool is_plain = true;
    for (; used < b.count && kept < wanted; used++) {
        const uint32_t size = b.sizes[used];
        b.sizes[used] = kept;
        kept += size;
        is_plain &= size <= LARGEST_PLAIN_BUCKET;
    }
    for (uint32_t bucket = used; bucket < b.count; bucket++)
        b.sizes[bucket] = kept;
    for (uint32_t i = 0; i < count; i++)
        spare[b.sizes[bucket_of(b.best_key, b.per_key, hits[i])]++] = hits[i];
    for (uint32_t bucket = 0, start = 0; !is_plain && bucket < used; start = b.sizes[bucket++]) {
        const uint32_t size = b.sizes[bucket] - start;
        if (size > LARGEST_PLAIN_BUCKET)
            sort_by_buckets(spare + start, hits + start, size, size, deals + 1);
    }
    insert_in_order(spare, hits, kept);
}

void cg_sort_hits(cg_hit *hits, cg_hit *spare, uint32_t count, uint32_t wanted)
{
    sort_by_buckets(hits, spare, count, wanted, 0);
}

void cg_best_write(cg_best *best, cg_hit *spare, const cg_results *results, uint64_t line,
                   bool finite, bool as_distances)
{
    cg_sort_hits(best->hits, spare, best->count, best->wanted);
    best->count = (uint32_t)cg_min(best->count, best->wanted);
    const cg_hit padding = {CG_NO_ID, finite ? -INFINITY : NAN, 0};
    if (results->counts)
        results->counts[line] = best->count;
    for (uint32_t rank = 0; rank < best->wanted; rank++) {
        const cg_hit hit = rank < best->count ? best->hits[rank] : padding;
        results->ids[line * best->wanted + rank] = hit.id;
        results->scores[line * best->wanted + rank] = cg_score_of(hit.key, as_distances);
    }
}
