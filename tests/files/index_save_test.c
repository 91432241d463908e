// Saving and loading through memory and callbacks, in parts, and with damage.
#include "support/changes.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct saved {
    const rig *r;
    model m;
    uint8_t *file;
    uint64_t bytes;
    // For the callbacks.
    uint64_t position;
    bool same;
    uint64_t done, total;
} saved;

static saved *saved_new(const rig *r, uint64_t dim, uint64_t rows)
{
    saved *s = test_alloc(1, sizeof *s);
    *s = (saved){r, .m = three_space_model(r, dim, CGRT_PLACEMENT_DEVICE)};
    change c = change_of(CGRT_WRITE_ADD, 0, rows, 1, 1);
    change_both(&s->m, &c);
    c = change_of(CGRT_WRITE_REMOVE, 1, rows / 50 + 1, 3, 2);
    change_both(&s->m, &c);
    s->file = save_to_memory(s->m.index, r->stream, &s->bytes);
    return s;
}

static void saved_free(saved *s)
{
    model_free(&s->m);
    free(s->file);
    free(s);
}

static bool loads_as(const saved *s, const cgrt_load_desc *desc, const model *m)
{
    cgrt_index *index = NULL;
    MUST(cgrt_index_load_from(s->r->stream, desc, NULL, &index));
    bool same = index_matches(m, index, s->r->stream);
    cgrt_index_destroy(index);
    return same;
}

static int32_t read_in_dribbles(void *bytes, uint64_t capacity, uint64_t *count, void *argument)
{
    saved *s = argument;
    *count = 1 + s->position % 4999;
    *count = *count < capacity ? *count : capacity;
    *count = *count < s->bytes - s->position ? *count : s->bytes - s->position;
    memcpy(bytes, s->file + s->position, *count);
    s->position += *count;
    return 0;
}

static cgrt_load_desc streaming_desc(saved *s)
{
    cgrt_load_desc desc = load_desc_of(NULL, 0);
    desc.read = read_in_dribbles;
    desc.user_data = s;
    s->position = 0;
    return desc;
}

// The save holds no lock, so its own callback can rewrite the whole index.
static int32_t compare_and_rewrite(const void *bytes, uint64_t count, void *argument)
{
    saved *s = argument;
    for (uint32_t round = 0; !s->position && round < 4; round++) {
        const change c = change_of(round % 2 ? CGRT_WRITE_REMOVE : CGRT_WRITE_UPSERT, 0,
                                   MODEL_ROWS - 10 * round, 1, 7 + round);
        change_both(&s->m, &c);
        MUST(cgrt_index_optimize(s->m.index, s->r->stream));
    }
    s->same &= count <= s->bytes - s->position && memcmp(bytes, s->file + s->position, count) == 0;
    s->position += s->same ? count : 0;
    return 0;
}

static int32_t disk_is_full(const void *bytes, uint64_t count, void *argument)
{
    (void)bytes;
    (void)count;
    (void)argument;
    return ENOSPC;
}

static bool note_progress(uint64_t done, uint64_t total, void *argument)
{
    saved *s = argument;
    s->same &= done >= s->done && done <= total;
    s->done = done;
    s->total = total;
    return s->same;
}

static void test_ways(const rig *r, uint64_t dim)
{
    saved *s = saved_new(r, dim, MODEL_ROWS);
    cgrt_load_desc load = load_desc_of(s->file, s->bytes);
    load.progress = note_progress;
    load.user_data = s;
    s->same = true;
    ok(loads_as(s, &load, &s->m) && s->same && s->done == s->total && s->total == MODEL_ROWS - 9,
       "spaces, tokens, attributes and the mark come back from memory, with progress");
    load = streaming_desc(s);
    load.placement = CGRT_PLACEMENT_HOST;
    ok(loads_as(s, &load, &s->m), "and from a callback that gives a little at a time");

    cgrt_save_desc save;
    cgrt_save_desc_init(&save, sizeof save);
    save.write = compare_and_rewrite;
    save.user_data = s;
    s->position = 0;
    uint64_t full = usage_of(s->m.index).device_bytes;
    MUST(cgrt_index_save_to(s->m.index, r->stream, &save, NULL));
    ok(s->same && s->position == s->bytes && index_matches(&s->m, s->m.index, r->stream),
       "a save holds the index as it was, while writes go on");
    ok(usage_of(s->m.index).device_bytes < full / 3,
       "and what it kept alive is freed when it ends");
    saved_free(s);
}

static void test_stopping(const rig *r)
{
    saved *s = saved_new(r, 5, 20);
    cgrt_index *index = NULL;
    cgrt_save_desc save = {sizeof save, .write = disk_is_full};
    cgrt_error *error = cgrt_index_save_to(s->m.index, r->stream, &save, NULL);
    bool right = cgrt_error_get_native_code(error) == ENOSPC &&
                 fails_with(error, CGRT_ERROR_IO, "the write callback failed");
    save.memory = s->file;
    right &= is_invalid(cgrt_index_save_to(s->m.index, r->stream, &save, NULL), "only one of");
    save = (cgrt_save_desc){sizeof save, .memory = s->file, .capacity = s->bytes,
                            .progress = note_progress, .user_data = s};
    cgrt_load_desc load = load_desc_of(s->file, s->bytes);
    load.progress = note_progress;
    load.user_data = s;
    right &= fails_with(cgrt_index_load_from(r->stream, &load, NULL, &index), CGRT_ERROR_CANCELLED,
                        "stopped") &&
             fails_with(cgrt_index_save_to(s->m.index, r->stream, &save, NULL),
                        CGRT_ERROR_CANCELLED, "stopped");
    ok(right && !index, "a callback's error and a hook's refusal stop the call");
    saved_free(s);
}

// Merges the parts into `whole`, if that is not NULL. Returns whether they were accepted.
static bool load_parts(saved *s, uint64_t parts, cgrt_index *whole)
{
    uint32_t combined = 0;
    for (uint64_t part = 0; part < parts; part++) {
        cgrt_load_desc desc = part % 2 ? streaming_desc(s) : load_desc_of(s->file, s->bytes);
        desc.part = part;
        desc.parts = parts;
        uint32_t residue = 0;
        cgrt_index *index = NULL;
        cgrt_error *error = cgrt_index_load_from(s->r->stream, &desc, &residue, &index);
        if (error) {
            cgrt_error_code code = cgrt_error_get_code(error);
            cgrt_error_destroy(error);
            return code != CGRT_ERROR_IO && code != CGRT_ERROR_UNSUPPORTED;
        }
        if (whole)
            MUST(cgrt_index_merge(whole, s->r->stream, index, CGRT_WRITE_ADD));
        cgrt_index_destroy(index);
        combined ^= residue;
    }
    return combined == 0;
}

static void test_parts(const rig *r, uint64_t rows, uint64_t parts)
{
    saved *s = saved_new(r, 24, rows);
    model whole = three_space_model(r, 24, CGRT_PLACEMENT_DEVICE);
    s->m.mark = 0;
    ok(load_parts(s, parts, whole.index) && index_matches(&s->m, whole.index, r->stream),
       "%d parts of %d rows make the whole, and their residues cancel", (int)parts, (int)rows);
    model_free(&whole);
    saved_free(s);
}

static void test_damage(const rig *r)
{
    saved *s = saved_new(r, 3, 3);
    const uint64_t size = s->bytes;
    uint64_t missed = 0;
    for (uint64_t at = 0; at < size; at += is_quick() || r->gpu ? 13 : 1) {
        s->file[at] ^= (uint8_t)(1 << at % 8);
        missed += load_parts(s, 1, NULL) + load_parts(s, 2, NULL);
        s->file[at] ^= (uint8_t)(1 << at % 8);
        s->bytes = at;
        cgrt_index *index = NULL;
        const cgrt_load_desc desc = streaming_desc(s);
        missed += !fails_with(cgrt_index_load_from(r->stream, &desc, NULL, &index), CGRT_ERROR_IO,
                              at < 8 ? "not a cgrt index" : "truncated");
        s->bytes = size;
    }
    ok(!missed && load_parts(s, 2, NULL), "a flipped bit or a cut is noticed wherever it is");
    saved_free(s);
}

static void test_empty(const rig *r)
{
    saved s = {r, .m = three_space_model(r, 4, CGRT_PLACEMENT_DEVICE)};
    const change c = change_of(CGRT_WRITE_ADD, 0, 0, 1, 77);
    change_both(&s.m, &c);
    s.file = save_to_memory(s.m.index, r->stream, &s.bytes);
    const cgrt_load_desc desc = load_desc_of(s.file, s.bytes);
    ok(loads_as(&s, &desc, &s.m) && s.m.mark == 77, "an empty index keeps its schema and its mark");
    model_free(&s.m);
    free(s.file);
}

static void test_small_memory(const rig *r)
{
    saved *s = saved_new(r, 5, 20);
    cgrt_save_desc save = {sizeof save, .memory = s->file, .capacity = s->bytes - 1};
    uint64_t bytes = 0;
    bool refused = is_invalid(cgrt_index_save_to(s->m.index, r->stream, &save, &bytes), "capacity");
    refused &= is_invalid(cgrt_index_save_to(s->m.index, r->stream, &save, NULL), "capacity");
    save.memory = NULL;
    refused &= is_invalid(cgrt_index_save_to(s->m.index, r->stream, &save, NULL), "set one of");
    ok(refused && bytes == s->bytes, "a save to too little memory fails, and gives the size");
    saved_free(s);
}

// A bit for each space that the load puts on the host. It frees the memory.
static uint32_t reload(const rig *r, cgrt_load_desc *desc)
{
    cgrt_index *index = NULL;
    MUST(cgrt_index_load_from(r->stream, desc, NULL, &index));
    cgrt_index_schema schema = {.struct_size = sizeof schema};
    MUST(cgrt_index_get_schema(index, &schema));
    uint32_t on_host = 0;
    for (uint32_t i = 0; i < schema.space_count; i++)
        on_host |= (uint32_t)(schema.spaces[i].placement == CGRT_PLACEMENT_HOST) << i;
    free((void *)desc->memory);
    uint64_t bytes = 0;
    const void *memory = save_to_memory(index, r->stream, &bytes);
    *desc = load_desc_of(memory, bytes);
    cgrt_index_destroy(index);
    return on_host;
}

static void test_placement(const rig *r)
{
    saved *s = saved_new(r, 5, 20);
    cgrt_index_schema schema = {.struct_size = sizeof schema};
    MUST(cgrt_index_get_schema(s->m.index, &schema));
    const char *names[] = {schema.spaces[HALF_SPACE].name, "absent"};
    const cgrt_placement placements[] = {CGRT_PLACEMENT_DEVICE, CGRT_PLACEMENT_DEVICE};
    cgrt_load_desc desc = load_desc_of(s->file, s->bytes);
    s->file = NULL;
    desc.placement = CGRT_PLACEMENT_HOST;
    desc.placed_spaces = names;
    desc.placements = placements;
    desc.placement_count = 2;
    cgrt_index *index = NULL;
    bool right = is_invalid(cgrt_index_load_from(r->stream, &desc, NULL, &index), "no space");
    desc.placement_count = 1;
    const uint32_t mixed = ALL_SPACES & ~(1 << HALF_SPACE);
    right &= reload(r, &desc) == mixed;
    right &= reload(r, &desc) == mixed && loads_as(s, &desc, &s->m);
    desc.placement = CGRT_PLACEMENT_DEVICE;
    ok(right && reload(r, &desc) == 0, "placement is set for each space, and saved");
    free((void *)desc.memory);
    saved_free(s);
}

static void run(rig *r)
{
    test_ways(r, is_quick() ? 300 : 4099);
    // Rows with no padding are read straight into their column.
    test_ways(r, is_quick() ? 296 : 4096);
    test_stopping(r);
    test_parts(r, MODEL_ROWS, 3);
    test_parts(r, 4, 7);
    test_damage(r);
    test_empty(r);
    test_small_memory(r);
    test_placement(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
