// Editing an index's columns on the CPU. A worker owns whole vectors.
#include "index/cpu/kernels.h"

#include "core/util.h"
#include "index/cpu/loops.h"
#include "index/cpu/storage.h"

typedef float floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t words __attribute__((vector_size(16)));
enum { LANES = 4, CHUNK = 256 };

typedef struct measures {
    floats squares;
    words largest;
} measures;

// `count` is a multiple of the lanes.
static void measure(measures *so_far, const float *values, uint32_t count)
{
    measures m = *so_far;
    for (uint32_t k = 0; k < count; k += LANES) {
        floats some = *(const floats *)(values + k);
        words magnitudes = (words)some & INT32_MAX;
        words larger = magnitudes > m.largest;
        m.largest = (magnitudes & larger) | (m.largest & ~larger);
        m.squares += some * some;
    }
    *so_far = m;
}

static cg_row_fault judge(const cg_store_rows *job, const void *row, const measures *m)
{
    float squares = 0;
    uint32_t largest = 0;
    for (unsigned lane = 0; lane < LANES; lane++) {
        squares += m->squares[lane];
        largest = (uint32_t)cg_max(largest, (uint32_t)m->largest[lane]);
    }
    if (!cg_length_is_doubtful(squares))
        return cg_fault_of(&job->shape, largest, (double)squares);
    double exact = 0;
    for (uint32_t k = 0; k < job->shape.dim; k++) {
        float value = 0;
        cg_load_values(job->shape.storage, row, k, 1, &value);
        exact += (double)value * (double)value;
    }
    return cg_fault_of(&job->shape, largest, exact);
}

static void store_row(const cg_cpu *cpu, const void *argument, uint64_t item)
{
    (void)cpu;
    const cg_store_rows *job = argument;
    const cg_space_shape *shape = &job->shape;
    uint64_t place = cg_place_of(&job->places, item);
    if (place == CG_NO_PLACE)
        return;
    const char *source = (const char *)job->source +
                         item * job->source_ld * cg_traits_of(job->source_storage).value_bytes;
    void *row = (char *)job->rows + place * shape->row_bytes;
    measures m = {{0}, {0}};
    for (uint32_t first = 0; first < shape->ld; first += CHUNK) {
        float values[CHUNK];
        uint32_t padded = (uint32_t)cg_min(shape->ld - first, CHUNK);
        uint32_t given = (uint32_t)cg_min(shape->dim - first, CHUNK);
        memset(values + padded - CG_ROW_ALIGNMENT, 0, CG_ROW_ALIGNMENT * sizeof(float));
        cg_load_values(job->source_storage, source, first, given, values);
        measure(&m, values, padded);
        cg_store_values(shape->storage, row, first, padded, values);
    }
    cg_row_fault fault = judge(job, row, &m);
    if (fault == CG_ROW_FINE)
        return;
    unsigned long long word = cg_fault_word(job, item, fault);
    unsigned long long seen = __atomic_load_n(job->first_fault, __ATOMIC_RELAXED);
    while (word < seen && !__atomic_compare_exchange_n(job->first_fault, &seen, word, true,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

static void fetch_row(const cg_cpu *cpu, const void *argument, uint64_t item)
{
    const cg_fetch_rows *job = argument;
    uint64_t place = cg_place_of(&job->places, item);
    float *vector = job->vectors + item * job->shape.dim;
    if (place != CG_NO_PLACE) {
        const void *row = cg_stored_row(job->rows, &job->shape, place);
        // The loops convert whole vectors, and the output has no padding.
        cg_space_shape whole = job->shape;
        whole.ld = whole.storage == CG_STORAGE_F32
                       ? 0
                       : (uint32_t)cg_round_down(whole.dim, CG_ROW_ALIGNMENT);
        if (whole.ld)
            cg_index_loops_for(cpu->simd)->as_floats(&whole, row, 1, vector);
        cg_load_values(whole.storage, row, whole.ld, whole.dim - whole.ld, vector + whole.ld);
        return;
    }
    for (uint32_t k = 0; k < job->shape.dim; k++)
        vector[k] = NAN;
}

static void copy_item(const cg_cpu *cpu, const void *argument, uint64_t item)
{
    (void)cpu;
    const cg_copy_items *job = argument;
    uint64_t from = job->from ? cg_place_of(&job->from_places, item) : CG_NO_PLACE;
    uint64_t to = cg_place_of(&job->to_places, item);
    if (to == CG_NO_PLACE)
        return;
    char *destination = (char *)job->to + to * job->item_bytes;
    if (from == CG_NO_PLACE)
        memcpy(memset(destination, 0, job->item_bytes), &job->blank, sizeof job->blank);
    else
        memcpy(destination, (const char *)job->from + from * job->item_bytes, job->item_bytes);
}

static void carry_bits(const cg_carry_bits *job, uint64_t count)
{
    uint64_t kept = cg_min(job->from_words, count);
    memcpy(job->to, job->from, kept * sizeof *job->to);
    memset(job->to + kept, 0, (count - kept) * sizeof *job->to);
}

static void flip_bits(const cg_flip_bits *job, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        if (job->slots[i] / 32 < job->words)
            job->bits[job->slots[i] / 32] ^= 1U << job->slots[i] % 32;
}

static void publish_view(const cg_publish_view *job)
{
    memcpy(cg_pointer(cg_address(job->view->self)), job->view, sizeof *job->view);
    __atomic_store_n(job->latest, job->view->self, __ATOMIC_SEQ_CST);
}

static void follow_view(const cg_follow_view *job)
{
    const cg_index_view *view = NULL;
    do {
        view = __atomic_load_n(job->latest, __ATOMIC_SEQ_CST);
        __atomic_store_n(job->cell, view, __ATOMIC_SEQ_CST);
    } while (view != __atomic_load_n(job->latest, __ATOMIC_SEQ_CST));
}

void cg_cpu_edit_rows(const cg_cpu *cpu, const cg_edit_rows *job)
{
    switch (job->step) {
    case CG_STORE_ROWS:
        cg_cpu_for_rows(cpu, job->count, job->store.shape.ld, store_row, &job->store);
        break;
    case CG_FETCH_ROWS:
        cg_cpu_for_rows(cpu, job->count, job->fetch.shape.ld, fetch_row, &job->fetch);
        break;
    case CG_COPY_ITEMS:
        cg_cpu_for_rows(cpu, job->count, job->copy.item_bytes / sizeof(float), copy_item,
                        &job->copy);
        break;
    case CG_CARRY_BITS:
        carry_bits(&job->carry, job->count);
        break;
    case CG_FLIP_BITS:
        flip_bits(&job->flip, job->count);
        break;
    case CG_PUBLISH_VIEW:
        publish_view(&job->publish);
        break;
    case CG_FOLLOW_VIEW:
        follow_view(&job->follow);
        break;
    }
}
