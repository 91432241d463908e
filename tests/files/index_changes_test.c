// Saving changes: what comes back, what it costs, and what a torn or damaged record does.
#include "support/changes.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char path[] = "/tmp/cgrt-test-XXXXXX";

typedef struct contents {
    char *bytes;
    uint64_t size;
    uint64_t position;
} contents;

static struct stat status_now(void)
{
    struct stat status;
    MUST_SYSTEM(stat(path, &status) == 0);
    return status;
}

// With room for more after it.
static contents read_file(void)
{
    contents file = {.size = (uint64_t)status_now().st_size};
    file.bytes = test_alloc(file.size + 4 * KIB, 1);
    int descriptor = open(path, O_RDONLY);
    MUST_SYSTEM(read(descriptor, file.bytes, file.size) == (ssize_t)file.size);
    close(descriptor);
    return file;
}

static int32_t read_contents(void *bytes, uint64_t capacity, uint64_t *count, void *argument)
{
    contents *file = argument;
    *count = capacity < file->size - file->position ? capacity : file->size - file->position;
    memcpy(bytes, file->bytes + file->position, *count);
    file->position += *count;
    return 0;
}

static uint64_t save_changes(const model *m)
{
    const cgrt_save_desc desc = {sizeof desc, path, .flags = CGRT_SAVE_CHANGES};
    uint64_t bytes = 0;
    MUST(cgrt_index_save_to(m->index, m->r->stream, &desc, &bytes));
    return bytes;
}

static void reload(model *m)
{
    cgrt_index_destroy(m->index);
    MUST(cgrt_index_load(m->r->stream, path, NULL, NULL, &m->index));
}

static bool loads_as(const model *m, const cgrt_load_desc *desc)
{
    cgrt_index *index = NULL;
    MUST(cgrt_index_load_from(m->r->stream, desc, NULL, &index));
    bool same = index_matches(m, index, m->r->stream);
    cgrt_index_destroy(index);
    return same;
}

static bool parts_make(const model *m, cgrt_load_desc desc)
{
    cgrt_index *whole = NULL;
    uint32_t combined = 0;
    for (desc.parts = 3; desc.part < desc.parts; desc.part++) {
        cgrt_index *part = NULL;
        uint32_t residue = 0;
        MUST(cgrt_index_load_from(m->r->stream, &desc, &residue, whole ? &part : &whole));
        if (part)
            MUST(cgrt_index_merge(whole, m->r->stream, part, CGRT_WRITE_ADD));
        cgrt_index_destroy(part);
        combined ^= residue;
    }
    bool same = index_matches(m, whole, m->r->stream);
    cgrt_index_destroy(whole);
    return same && !combined;
}

// By path, through a callback, in parts, and by inspection.
static bool file_holds(const model *m)
{
    contents file = read_file();
    cgrt_load_desc by_path = load_desc_of(NULL, 0);
    cgrt_load_desc by_callback = by_path;
    by_path.path = path;
    by_callback.read = read_contents;
    by_callback.user_data = &file;
    cgrt_index_info saved = {.struct_size = sizeof saved};
    cgrt_index_info live = saved;
    MUST(cgrt_index_inspect(path, NULL, NULL, &saved));
    MUST(cgrt_index_get_info(m->index, &live));
    bool same = loads_as(m, &by_path) && loads_as(m, &by_callback) &&
                parts_make(m, load_desc_of(file.bytes, file.size)) && saved.count == live.count &&
                saved.next_id == live.next_id && saved.bytes == file.size;
    free(file.bytes);
    return same;
}

static model full_model(const rig *r, uint64_t dim, uint64_t rows)
{
    model m = three_space_model(r, dim, CGRT_PLACEMENT_DEVICE);
    const change c = change_of(CGRT_WRITE_ADD, 0, rows, 1, 1);
    change_both(&m, &c);
    save_changes(&m);
    return m;
}

static void test_random_changes(const rig *r)
{
    model m = full_model(r, 13, 200);
    uint64_t seed = 5;
    uint64_t rewrites = 0;
    uint64_t appends = 0;
    bool right = true;
    for (uint32_t stamp = 2; stamp < (is_quick() ? 120 : 400) && right; stamp++) {
        const change c = random_change(&m, 0, 250, 30, stamp, &seed);
        change_both(&m, &c);
        if (stamp % 3 == 0)
            continue;
        const struct stat before = status_now();
        right = save_changes(&m) == (uint64_t)status_now().st_size;
        rewrites += status_now().st_ino != before.st_ino;
        appends += status_now().st_ino == before.st_ino;
        right &= stamp % 7 || file_holds(&m);
        if (stamp % 17 == 0)
            reload(&m);
        if (stamp % 23 == 0)
            MUST(cgrt_index_optimize(m.index, r->stream));
    }
    ok(right && rewrites && appends > 8 * rewrites,
       "writes of every kind come back, through %d records and %d rewrites", (int)appends,
       (int)rewrites);
    model_free(&m);
}

static void rewrite_rows(model *m, uint64_t first, uint64_t count)
{
    model_redraw(m, first, count);
    model_write(m, first, count);
    save_changes(m);
}

static void test_growth(const rig *r)
{
    const cgrt_space_config first[] = {
        space_of("text", 70, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0),
        space_of("terms", 500, CGRT_METRIC_DOT, CGRT_DTYPE_F32, CGRT_SPACE_SPARSE)};
    const cgrt_space_config later[] = {
        space_of("image", 9, CGRT_METRIC_L2, CGRT_DTYPE_BF16, CGRT_SPACE_OPTIONAL),
        space_of("words", 4, CGRT_METRIC_COSINE, CGRT_DTYPE_F16, CGRT_SPACE_TOKENS),
        space_of("sound", 16, CGRT_METRIC_COSINE, CGRT_DTYPE_F32, CGRT_SPACE_OPTIONAL)};
    model m = model_new(r, first, COUNT(first), 300, 12, true);
    rewrite_rows(&m, 0, 280);
    const ino_t inode = status_now().st_ino;
    bool right = true;
    for (uint64_t i = 0; i < COUNT(later); i++) {
        model_add_space(&m, later[i]);
        if (m.attribute_count < MODEL_MOST_ATTRIBUTES)
            model_add_attribute(&m);
        if (i == 1)
            save_changes(&m);
        rewrite_rows(&m, 265 + 5 * i, 20);
        rewrite_rows(&m, 270, 10);
        right &= file_holds(&m);
    }
    ok(right && status_now().st_ino == inode, "new spaces and attributes are appended too");
    reload(&m);
    MUST(cgrt_index_save(m.index, r->stream, path, NULL, NULL));
    ok(file_holds(&m), "and a whole save holds optional and sparse spaces, and typed attributes");
    model_free(&m);
}

static void change_and_save(model *m, change c)
{
    change_both(m, &c);
    save_changes(m);
}

static void test_cost(const rig *r)
{
    model m = full_model(r, 1000, 300);
    const uint64_t base = save_changes(&m);
    change c = change_of(CGRT_WRITE_REPLACE, 0, 100, 1, 2);
    c.spaces = 0;
    change_and_save(&m, c);
    const uint64_t relabelled = save_changes(&m);
    change_and_save(&m, change_of(CGRT_WRITE_UPSERT, 7, 1, 1, 3));
    change_and_save(&m, change_of(CGRT_WRITE_REMOVE, 200, 50, 1, 4));
    ok(relabelled - base < 3000 && save_changes(&m) - relabelled < 6000 && file_holds(&m),
       "a save costs what changed: attributes alone, one row, or only ids");
    uint64_t fresh = 0;
    free(save_to_memory(m.index, r->stream, &fresh));
    MUST(cgrt_index_save(m.index, r->stream, path, NULL, NULL));
    contents file = read_file();
    ok(file.size == fresh, "a plain save leaves no removed row behind");
    file.size += 100;
    cgrt_load_desc desc = load_desc_of(NULL, 0);
    desc.read = read_contents;
    desc.user_data = &file;
    ok(loads_as(&m, &desc) && file.position == fresh, "and a stream is not read past its end");
    free(file.bytes);
    model_free(&m);
}

// The mark of what loads; 0 if that is refused as damaged.
static uint64_t mark_in(const rig *r, cgrt_load_desc desc)
{
    cgrt_index *index = NULL;
    cgrt_error *error = cgrt_index_load_from(r->stream, &desc, NULL, &index);
    if (error)
        return !fails_with(error, CGRT_ERROR_IO, "damaged");
    uint64_t mark = 0;
    MUST(cgrt_index_get_mark(index, &mark));
    cgrt_index_destroy(index);
    return mark;
}

static uint64_t mark_when_blank(const rig *r, contents file, uint64_t first, uint64_t end)
{
    char *copy = memcpy(test_alloc(file.size + 4 * KIB, 1), file.bytes, file.size);
    memset(copy + first, 0, end - first);
    uint64_t mark = mark_in(r, load_desc_of(copy, end > file.size ? end : file.size));
    free(copy);
    return mark;
}

static void test_torn_and_damaged(const rig *r)
{
    model m = full_model(r, 5, 200);
    uint64_t ends[4] = {save_changes(&m)};
    for (uint32_t i = 1; i < COUNT(ends); i++) {
        change_and_save(&m, change_of(CGRT_WRITE_UPSERT, 198, i == 1 ? 1 : 9, 1, 10 + i));
        ends[i] = save_changes(&m);
    }
    const contents file = read_file();
    uint64_t wrong_cuts = 0;
    uint64_t missed = 0;
    for (uint64_t at = ends[0]; at < file.size; at += is_quick() || r->gpu ? 29 : 1) {
        uint64_t want = at < ends[1] ? 1 : at < ends[2] ? 11 : 12;
        wrong_cuts += mark_in(r, load_desc_of(file.bytes, at)) != want;
        ((uint8_t *)file.bytes)[at] ^= (uint8_t)(1 << at % 8);
        missed += mark_in(r, load_desc_of(file.bytes, file.size)) != 0;
        ((uint8_t *)file.bytes)[at] ^= (uint8_t)(1 << at % 8);
    }
    ok(!wrong_cuts, "a file that is cut within a record holds those before");
    ok(!missed, "a flipped bit is refused in every record, the last included");
    const uint64_t sector = (ends[2] / 512 + 1) * 512;
    ok(sector + 512 < file.size && mark_when_blank(r, file, ends[2], sector) == 12 &&
           mark_when_blank(r, file, sector, sector + 512) == 12 &&
           mark_when_blank(r, file, ends[2], file.size) == 12 &&
           mark_when_blank(r, file, file.size, file.size + 700) == 13,
       "a last record with sectors that a power cut left blank is torn");
    ok(!mark_when_blank(r, file, ends[1], ends[1] + 600) &&
           !mark_when_blank(r, file, ends[2] - 600, ends[2]),
       "but an earlier one is damaged");
    memmove(file.bytes + ends[1], file.bytes + ends[2], ends[3] - ends[2]);
    ok(!mark_in(r, load_desc_of(file.bytes, ends[1] + ends[3] - ends[2])),
       "so is a file that lacks a record");
    free(file.bytes);
    model_free(&m);
}

static bool part_loads(const rig *r, contents file, uint64_t part)
{
    cgrt_load_desc desc = load_desc_of(file.bytes, file.size);
    desc.part = part;
    desc.parts = 2;
    return mark_in(r, desc) != 0;
}

static void test_parts_check_themselves(const rig *r)
{
    model m = full_model(r, 4099, 400);
    contents file = read_file();
    bool right = file_holds(&m);
    for (uint64_t tenth = 1; tenth < 10; tenth++) {
        const uint64_t at = file.size / 100 * (10 * tenth + 1);
        file.bytes[at] ^= 1;
        right &= !part_loads(r, file, tenth >= 5);
        // Far from its own rows, the other part has not even read it.
        right &= (tenth > 2 && tenth < 7) || tenth == 9 || part_loads(r, file, tenth < 5);
        file.bytes[at] ^= 1;
    }
    ok(right, "a part refuses damage to its own rows, with no residues to combine");
    free(file.bytes);
    model_free(&m);
}

static void run(rig *r)
{
    test_random_changes(r);
    test_growth(r);
    test_cost(r);
    test_torn_and_damaged(r);
    test_parts_check_themselves(r);
}

int main(void)
{
    close(mkstemp(path));
    for_each_backend(run);
    unlink(path);
    return tap_done();
}
