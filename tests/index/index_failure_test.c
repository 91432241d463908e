// Fails each host and device allocation of every kind of write in turn, and compares the index with
// a model afterwards. It links the library's inner parts, with the allocators wrapped. The CPU
// backend is made to treat the host as a GPU does, so pinned and pageable rows run there too.
#include "backend/call.h"
#include "index/table.h"
#include "support/changes.h"
#include "support/corpus.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { NARROW = 21, WIDE = 4099, DENSE_SPACES = 1 << MAIN_SPACE | 1 << HALF_SPACE };

// With `lasting`, everything after the first failure fails too, so that no retry hides it.
static _Atomic long countdown = -1;
static atomic_bool lasting;
static atomic_bool injected;
static _Atomic long pins_left;

static bool should_fail(void)
{
    bool fails = atomic_fetch_sub(&countdown, 1) == 0 || (lasting && injected);
    if (fails) {
        injected = true;
        errno = ENOMEM;
    }
    return fails;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
int __real_mprotect(void *start, size_t bytes, int protection);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);
int __wrap_mprotect(void *start, size_t bytes, int protection);

void *__wrap_malloc(size_t size)
{
    return should_fail() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return should_fail() ? NULL : __real_calloc(count, size);
}

int __wrap_mprotect(void *start, size_t bytes, int protection)
{
    return protection && should_fail() ? -1 : __real_mprotect(start, bytes, protection);
}
// NOLINTEND(bugprone-reserved-identifier)

static cg_memory_ops real;

static cgrt_error *free_bytes(cg_backend *backend, uint64_t *bytes)
{
    *bytes = should_fail() ? 0 : backend->device.total_memory;
    return NULL;
}

static cgrt_error *host_register(void *memory, uint64_t bytes)
{
    return pins_left-- > 0 ? real.host_register(memory, bytes) : cg_error_cuda(2, NULL);
}

static rig intercepted(const rig *r)
{
    rig own = {.context = context_like(r), .gpu = r->gpu};
    cg_backend_ops *ops = cg_pointer(cg_address(cg_ops(own.context)));
    real = ops->memory;
    // Where the driver overcommits, every allocation on the device first asks what is free.
    ops->memory.traits.overcommits = true;
    ops->memory.free_bytes = free_bytes;
    ops->memory.host_register = host_register;
    own.context->backend->shares_host_memory = false;
    own.stream = role_stream(&own, CGRT_ROLE_GENERAL);
    pins_left = INT32_MAX;
    return own;
}

static void close_rig(const rig *own)
{
    cgrt_stream_destroy(own->stream);
    cgrt_context_destroy(own->context);
}

typedef enum action { WRITE, REMOVE_BY_FILTER, MERGE, GROW, OPTIMIZE, SAVE, LOAD } action;

typedef struct scenario {
    const char *name;
    action action;
    cgrt_write_mode mode;
    uint32_t spaces;
    uint64_t first, count;
} scenario;

typedef struct subject {
    const rig *r;
    const scenario *s;
    cgrt_placement placement;
    uint64_t dim;
    model after;
    change c;
    described_change *d;
    cgrt_index *source;
    cgrt_index_schema additions;
    void *file;
    uint64_t file_bytes;
} subject;

static cgrt_error *remove_by_filter(const subject *u, cgrt_index *index)
{
    cgrt_query_desc filter;
    cgrt_query_desc_init(&filter, sizeof filter);
    filter.among_ids = u->c.ids;
    filter.among_count = u->c.count;
    cgrt_write_desc write = u->d->desc;
    write.count = 0;
    write.filter = &filter;
    return cgrt_index_write(index, u->r->stream, &write, NULL);
}

static cgrt_error *act(const subject *u, cgrt_index **index)
{
    cgrt_stream *stream = u->r->stream;
    cgrt_load_desc load = load_desc_of(u->file, u->file_bytes);
    load.placement = u->placement;
    const cgrt_save_desc save = {sizeof save, .memory = u->file, .capacity = u->file_bytes};
    const cgrt_write_desc growth = {sizeof growth, .mode = CGRT_WRITE_GROW,
                                    .additions = &u->additions};
    cgrt_index *old = *index;
    switch (u->s->action) {
    case WRITE:
        return cgrt_index_write(*index, stream, &u->d->desc, NULL);
    case REMOVE_BY_FILTER:
        return remove_by_filter(u, *index);
    case MERGE:
        return cgrt_index_merge(*index, stream, u->source, CGRT_WRITE_UPSERT);
    case GROW:
        return cgrt_index_write(*index, stream, &growth, NULL);
    case OPTIMIZE:
        return cgrt_index_optimize(*index, stream);
    case SAVE:
        return cgrt_index_save_to(*index, stream, &save, NULL);
    default:
        CGRT_CHECK(cgrt_index_load_from(stream, &load, NULL, index));
        cgrt_index_destroy(old);
        return NULL;
    }
}

static void grow_to_suit(const scenario *s, model *m, change *c)
{
    if (!(s->spaces >> OPTIONAL_SPACE))
        return;
    grow_both_by(m, MOST_SPACES, MODEL_MOST_ATTRIBUTES);
    c->attributes = GROWN_ATTRIBUTES;
}

// It has holes, so that writes reuse slots and upkeep has work.
static model starting_model(const subject *u, uint64_t rows)
{
    model m = three_space_model(u->r, u->dim, u->placement);
    change c = change_of(CGRT_WRITE_ADD, 0, rows, 1, 1);
    grow_to_suit(u->s, &m, &c);
    c.spaces = (1U << m.space_count) - 1;
    change_both(&m, &c);
    c = change_of(CGRT_WRITE_REMOVE, 0, 3, 2, 2);
    change_both(&m, &c);
    return m;
}

static bool survives_each_failure(subject *u, uint64_t rows, long *turns)
{
    bool right = true;
    bool failed = true;
    for (long turn = 0; failed && right; turn++, ++*turns) {
        model before = starting_model(u, rows);
        MUST(cgrt_context_trim(u->r->context));
        injected = false;
        lasting = turn % 2;
        countdown = turn / 2;
        cgrt_error *error = act(u, &before.index);
        countdown = -1;
        lasting = false;
        failed = injected;
        right = error ? failed && cgrt_error_get_category(error) == CGRT_CATEGORY_MEMORY &&
                            index_matches(&before, before.index, u->r->stream)
                      : true;
        // What failed must work the next time.
        if (error)
            MUST(act(u, &before.index));
        right &= index_matches(&u->after, before.index, u->r->stream);
        if (!right)
            note("%s, turn %ld: %s", u->s->name, turn, cgrt_error_get_message(error));
        cgrt_error_destroy(error);
        model_free(&before);
    }
    return right;
}

static void test_scenario(const rig *r, const scenario *s, uint64_t dim, uint64_t rows,
                          cgrt_placement placement)
{
    subject u = {r, s, placement, dim, .c = change_of(s->mode, s->first, s->count, 1, 3)};
    u.c.spaces = s->spaces;
    u.c.flags |= CGRT_WRITE_IGNORE_MISSING;
    model source = three_space_model(r, dim, placement);
    grow_to_suit(s, &source, &u.c);
    u.d = describe_change(&u.c, dim);
    u.after = starting_model(&u, rows);
    if (s->action >= SAVE)
        u.file = save_to_memory(u.after.index, r->stream, &u.file_bytes);
    u.source = source.index;
    if (s->action == MERGE) {
        MUST(cgrt_index_write(u.source, r->stream, &u.d->desc, NULL));
        u.c.flags = 0;
    }
    if (s->action <= MERGE)
        change_model(&u.after, &u.c);
    cgrt_space_config room[MOST_SPACES];
    u.additions = additions_for(&u.after, MOST_SPACES, MODEL_MOST_ATTRIBUTES, room);
    if (s->action == GROW)
        model_grow(&u.after, &u.additions);
    long turns = 0;
    bool right = survives_each_failure(&u, rows, &turns);
    ok(right && turns > 8, "%s: each of %ld failures changes nothing, or is survived", s->name,
       turns);
    model_free(&source);
    model_free(&u.after);
    described_change_free(u.d);
    free(u.file);
}

static void test_failures(rig *r)
{
    static const scenario small[] = {
        {"adding", WRITE, CGRT_WRITE_ADD, ALL_SPACES, 40, 15},
        {"replacing", WRITE, CGRT_WRITE_REPLACE, ALL_SPACES, 0, 12},
        {"replacing in one space", WRITE, CGRT_WRITE_REPLACE, 1 << HALF_SPACE, 3, 4},
        {"setting attributes", WRITE, CGRT_WRITE_REPLACE, 0, 3, 9},
        {"upserting", WRITE, CGRT_WRITE_UPSERT, ALL_SPACES, 38, 5},
        {"removing", WRITE, CGRT_WRITE_REMOVE, 0, 0, 35},
        {"merging", MERGE, CGRT_WRITE_UPSERT, ALL_SPACES, 30, 20},
        {.name = "optimizing", OPTIMIZE},
        {.name = "saving", SAVE},
        {.name = "loading", LOAD},
        {"replacing in an optional space", WRITE, CGRT_WRITE_REPLACE, 1 << OPTIONAL_SPACE, 3, 12},
        {"merging a grown index", MERGE, CGRT_WRITE_UPSERT, GROWN_SPACES, 30, 20},
        {"upserting in a grown index", WRITE, CGRT_WRITE_UPSERT, GROWN_SPACES, 35, 9},
        {.name = "growing", GROW},
        {"removing by a filter", REMOVE_BY_FILTER, CGRT_WRITE_REMOVE, 0, 0, 35},
        {"optimizing a grown index", OPTIMIZE, .spaces = GROWN_SPACES},
    };
    static const scenario large[] = {
        {"outgrowing the shared pool", WRITE, CGRT_WRITE_ADD, DENSE_SPACES, 20, 240},
        {"outgrowing the device", WRITE, CGRT_WRITE_ADD, ALL_SPACES, 10, 10},
    };
    rig own = intercepted(r);
    for (size_t i = 0; i < COUNT(small); i++)
        if (!is_quick() || i % 4 == 1)
            test_scenario(&own, &small[i], NARROW, 40, CGRT_PLACEMENT_DEVICE);
    if (!is_quick()) {
        test_scenario(&own, &large[0], WIDE, 20, CGRT_PLACEMENT_DEVICE);
        test_scenario(&own, &large[1], WIDE, 10, CGRT_PLACEMENT_HOST);
    }
    close_rig(&own);
}

// The rows that are given replace some and add others, and are enough for new postings.
static bool sparse_write_survives(const rig *r, long turn, bool *failed)
{
    enum { ROWS = 150, GIVEN = 100 };
    const cgrt_space_config space =
        space_of("terms", 500, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE);
    model m = model_new(r, &space, 1, ROWS, 2, false);
    model_write(&m, 0, GIVEN);
    const vector_list given = random_vectors(&m, 0, GIVEN, 2);
    uint64_t ids[GIVEN];
    for (uint64_t i = 0; i < GIVEN; i++)
        ids[i] = corpus_id(ROWS - GIVEN + i);
    const cgrt_space_rows rows = {sizeof rows, NULL,          given.values,
                                  CGRT_AUTO,   given.offsets, .terms = given.terms};
    const cgrt_write_desc desc = {sizeof desc, GIVEN, ids, &rows, 1, .mode = CGRT_WRITE_UPSERT};
    MUST(cgrt_context_trim(r->context));
    injected = false;
    lasting = turn % 2;
    countdown = turn / 2;
    cgrt_error *error = cgrt_index_write(m.index, r->stream, &desc, NULL);
    countdown = -1;
    lasting = false;
    *failed = injected;
    if (!error)
        model_apply(&m, &desc);
    bool right = (!error || cgrt_error_get_category(error) == CGRT_CATEGORY_MEMORY) &&
                 index_matches(&m, m.index, r->stream);
    MUST(cgrt_index_optimize(m.index, r->stream));
    right &= index_matches(&m, m.index, r->stream);
    cgrt_error_destroy(error);
    vector_list_free(given);
    model_free(&m);
    return right;
}

static void test_sparse_failures(rig *r)
{
    rig own = intercepted(r);
    bool right = true;
    long turns = 0;
    for (bool failed = true; failed && right; turns++)
        right = sparse_write_survives(&own, turns, &failed);
    ok(right && turns > 8, "terms and their postings: each of %ld failures leaves searches right",
       turns);
    close_rig(&own);
}

// The first write gives the space its basis, the second uses it, and optimizing makes it anew.
static bool training_survives(const rig *r, cg_basis_choice basis, long turn, bool *failed)
{
    enum { ROWS = 80, HALF = ROWS / 2, DIM = 260 };
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, ROWS, DIM, 1);
    c.index->table->spaces[0].fixed_basis = basis;
    uint64_t ids[ROWS];
    for (uint64_t i = 0; i < ROWS; i++)
        ids[i] = corpus_id(i);
    MUST(cgrt_context_trim(r->context));
    injected = false;
    lasting = turn % 2;
    countdown = turn / 2;
    cgrt_error *error = NULL;
    for (uint64_t first = 0; first < ROWS && !error; first += HALF) {
        error = cgrt_index_add(c.index, r->stream, HALF, ids + first, c.values + first * DIM, DIM);
        memset(c.present + first, !error, HALF);
    }
    if (!error)
        error = cgrt_index_optimize(c.index, r->stream);
    countdown = -1;
    lasting = false;
    *failed = injected;
    bool right = (!error || cgrt_error_get_category(error) == CGRT_CATEGORY_MEMORY) &&
                 search_is_exact(&c, c.values, search_desc(2, 3));
    MUST(cgrt_index_optimize(c.index, r->stream));
    const cgrt_index_usage usage = usage_of(c.index);
    right &= (basis == CG_BASIS_AXES ? usage.spaces_with_axes : usage.spaces_with_centres) ==
                 c.present[0] &&
             search_is_exact(&c, c.values, search_desc(2, 3));
    cgrt_error_destroy(error);
    corpus_free(&c);
    return right;
}

static void test_training_failures(rig *r)
{
    rig own = intercepted(r);
    for (cg_basis_choice basis = CG_BASIS_AXES + is_quick(); basis <= CG_BASIS_CENTRES; basis++) {
        bool right = true;
        long turns = 0;
        for (bool failed = true; failed && right; turns++)
            right = training_survives(&own, basis, turns, &failed);
        ok(right && turns > 8, "training %s: each of %ld failures leaves searches right",
           basis == CG_BASIS_AXES ? "axes" : "centres", turns);
    }
    close_rig(&own);
}

static void test_full_device(rig *r)
{
    rig own = intercepted(r);
    model m = three_space_model(&own, WIDE, CGRT_PLACEMENT_DEVICE);
    const change c = change_of(CGRT_WRITE_ADD, 0, MODEL_ROWS, 1, 1);
    described_change *d = describe_change(&c, WIDE);
    cgrt_device_info *device = &own.context->backend->device;
    uint64_t total = device->total_memory;
    device->total_memory = 6 * MIB;
    cgrt_error *error = cgrt_index_write(m.index, own.stream, &d->desc, NULL);
    device->total_memory = total;
    ok(fails_with(error, CGRT_ERROR_OUT_OF_MEMORY,
                  "has 6.0 MiB; create or load the index with its rows on the host") &&
           usage_of(m.index).device_bytes < 64 * KIB && index_matches(&m, m.index, own.stream),
       "rows that do not fit are refused, and nothing stays allocated");
    described_change_free(d);
    model_free(&m);
    close_rig(&own);
}

static void test_recoding_gives_way(rig *r)
{
    enum { DIM = 1024, OLD_ROWS = 8000, ROWS = 24000, STEP = 100 };
    const uint64_t row_bytes = DIM * 5 + 32;
    if (is_quick())
        return;
    rig own = intercepted(r);
    corpus c = corpus_new(&own, CGRT_METRIC_L2, CGRT_DTYPE_F32, ROWS, DIM, 0);
    random_rows(c.values + (size_t)OLD_ROWS * DIM, ROWS - OLD_ROWS, DIM, 20, 9);
    uint64_t rows = OLD_ROWS;
    corpus_add(&c, 0, rows);
    // The later rows lie elsewhere, so a second set of codes begins to grow.
    for (; rows < ROWS - 1000 && usage_of(c.index).device_bytes < rows * row_bytes + 14 * MIB;
         rows += STEP)
        corpus_add(&c, rows, STEP);
    cgrt_device_info *device = &own.context->backend->device;
    const uint64_t total = device->total_memory;
    const uint64_t limit = device->total_memory = usage_of(c.index).device_bytes;
    corpus_add(&c, rows, 1000);
    device->total_memory = total;
    ok(rows < ROWS - 1000 && usage_of(c.index).device_bytes <= limit &&
           search_is_exact(&c, c.values + rows * DIM, search_desc(3, 5)),
       "on a full device, new rows get the memory that recoding had taken");
    corpus_free(&c);
    close_rig(&own);
}

// With no pins at all the tokens could not be on the host either, so they stay few.
static void test_rows_on_host(const rig *r, long pins, const char *name)
{
    rig own = intercepted(r);
    pins_left = pins;
    model m = three_space_model(&own, WIDE, CGRT_PLACEMENT_HOST);
    uint64_t seed = 5;
    bool right = true;
    change c = change_of(CGRT_WRITE_ADD, 0, 100, 1, 1);
    for (uint32_t stamp = 2; stamp < (is_quick() ? 10 : 30) && right; stamp++) {
        if (c.count > 5)
            c.spaces &= ~(1U << TOKEN_SPACE);
        if (stamp == 4)
            grow_both_by(&m, 1, 0);
        change_both(&m, &c);
        right = index_matches(&m, m.index, own.stream);
        c = random_change(&m, 0, MODEL_ROWS, stamp % 3 ? 150 : 5, stamp, &seed);
    }
    uint64_t bytes = 0;
    void *file = save_to_memory(m.index, own.stream, &bytes);
    cgrt_load_desc desc = load_desc_of(file, bytes);
    desc.placement = CGRT_PLACEMENT_HOST;
    cgrt_index_destroy(m.index);
    MUST(cgrt_index_load_from(own.stream, &desc, NULL, &m.index));
    cgrt_index_usage usage = usage_of(m.index);
    ok(right && index_matches(&m, m.index, own.stream) &&
           usage.device_bytes < usage.host_bytes / 2 && usage.host_bytes > bytes / 2,
       "rows on the host are written, searched, saved and loaded %s", name);
    if (!pins) {
        c = change_of(CGRT_WRITE_UPSERT, 0, MODEL_ROWS, 1, 99);
        described_change *d = describe_change(&c, WIDE);
        ok(fails_with(cgrt_index_write(m.index, own.stream, &d->desc, NULL),
                      CGRT_ERROR_OUT_OF_MEMORY, "keep their space on the device") &&
               index_matches(&m, m.index, own.stream),
           "but many tokens are refused then");
        described_change_free(d);
    }
    free(file);
    model_free(&m);
    close_rig(&own);
}

static void test_pinning(rig *r)
{
    test_rows_on_host(r, INT32_MAX, "when they are pinned");
    test_rows_on_host(r, 1, "when pinning runs out");
    test_rows_on_host(r, 0, "when pinning is refused");
}

int main(void)
{
    for_each_backend(test_failures);
    for_each_backend(test_sparse_failures);
    for_each_backend(test_training_failures);
    for_each_backend(test_full_device);
    for_each_backend(test_recoding_gives_way);
    for_each_backend(test_pinning);
    return tap_done();
}
