// Removing the rows that pass a filter.
#include "support/model.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { ROWS = 2000 };

typedef struct removal {
    cgrt_condition condition;
    cgrt_query_desc filter;
    cgrt_write_desc write;
} removal;

static void remove_below(removal *self, uint64_t attribute, uint64_t limit)
{
    self->condition = (cgrt_condition){sizeof self->condition, attribute_names[attribute], limit,
                                       .comparison = CGRT_LESS};
    cgrt_query_desc_init(&self->filter, sizeof self->filter);
    self->filter.conditions = &self->condition;
    self->filter.condition_count = 1;
    self->write =
        (cgrt_write_desc){sizeof self->write, .mode = CGRT_WRITE_REMOVE, .filter = &self->filter};
}

static model filled_model(const rig *r)
{
    const cgrt_space_config spaces[] = {
        space_of("text", 9, CGRT_METRIC_DOT, CGRT_DTYPE_F32, 0),
        space_of("image", 5, CGRT_METRIC_L2, CGRT_DTYPE_F16, CGRT_SPACE_OPTIONAL)};
    model m = model_new(r, spaces, COUNT(spaces), ROWS, 0, true);
    model_add_attribute(&m);
    model_add_attribute(&m);
    model_redraw(&m, 0, ROWS);
    model_write(&m, 0, ROWS);
    return m;
}

static void test_random_filters(const rig *r)
{
    model m = filled_model(r);
    bool right = true;
    uint64_t in_all = 0;
    for (uint64_t round = 0; round < (is_quick() ? 8 : 40) && right; round++) {
        const uint64_t attribute = round % m.attribute_count;
        const uint64_t limit = random_attribute(&m, attribute);
        const uint64_t spared = corpus_id(below(&m, ROWS));
        removal self;
        remove_below(&self, attribute, limit);
        self.filter.exclude_ids = &spared;
        self.filter.exclude_count = 1;
        self.write.flags = CGRT_WRITE_SET_MARK;
        self.write.mark = m.mark = round + 1;
        uint64_t wanted = 0;
        for (uint64_t row = 0; row < ROWS; row++) {
            if (corpus_id(row) == spared ||
                compare_values(attribute_types[attribute], m.attributes[attribute][row], limit) >=
                    0)
                continue;
            wanted += m.present[row];
            m.present[row] = false;
        }
        uint64_t removed = UINT64_MAX;
        MUST(cgrt_index_write(m.index, r->stream, &self.write, &removed));
        in_all += removed;
        if (round % 5 == 4)
            model_save_and_load(&m);
        right = removed == wanted && index_matches(&m, m.index, r->stream);
        model_write(&m, below(&m, ROWS / 2), ROWS / 2);
    }
    ok(right && in_all > ROWS,
       "seeded filters on each type remove the model's rows, and count them");
    model_free(&m);
}

static void test_refusals(const rig *r)
{
    model m = filled_model(r);
    removal self;
    remove_below(&self, 0, 5);
    self.write.mode = CGRT_WRITE_REPLACE;
    bool right =
        is_invalid(cgrt_index_write(m.index, r->stream, &self.write, NULL), "goes only with");
    remove_below(&self, 0, 5);
    self.write.count = 1;
    self.write.ids = &(uint64_t){corpus_id(0)};
    right &= is_invalid(cgrt_index_write(m.index, r->stream, &self.write, NULL), "in place of ids");
    remove_below(&self, 0, 5);
    self.condition.attribute = "colour";
    right &= is_invalid(cgrt_index_write(m.index, r->stream, &self.write, NULL), "no attribute");
    ok(right && index_matches(&m, m.index, r->stream), "a bad or misplaced filter removes nothing");
    model_free(&m);
}

// A removal that waits in line, behind a write that moves a row out of its filter and another in.
typedef struct race {
    model *m;
    removal removal;
    pthread_t thread;
    cgrt_stream *stream;
    atomic_bool is_waiting;
    uint64_t listed;
    uint64_t removed;
} race;

static bool note_waiting(uint64_t done, uint64_t total, void *argument)
{
    ((race *)argument)->is_waiting = true;
    return done <= total;
}

static bool count_passing(uint64_t *mark, void *argument)
{
    race *self = argument;
    *mark = self->m->mark;
    MUST(cgrt_index_select(self->m->index, self->stream, &self->removal.filter, 0, NULL,
                           &self->listed));
    return true;
}

static void *remove_in_turn(void *argument)
{
    race *self = argument;
    MUST(cgrt_index_write(self->m->index, self->stream, &self->removal.write, &self->removed));
    return NULL;
}

static bool start_removal(uint64_t *mark, void *argument)
{
    race *self = argument;
    *mark = self->m->mark;
    MUST_SYSTEM(pthread_create(&self->thread, NULL, remove_in_turn, self) == 0);
    while (!self->is_waiting)
        sched_yield();
    return true;
}

static void test_one_transaction(const rig *r)
{
    model m = filled_model(r);
    m.attributes[0][0] = 0;
    m.attributes[0][1] = 9;
    model_write(&m, 0, 2);
    race self = {&m, .stream = role_stream(r, CGRT_ROLE_GENERAL)};
    remove_below(&self.removal, 0, 5);
    self.removal.write.progress = note_waiting;
    self.removal.write.before_commit = count_passing;
    self.removal.write.user_data = &self;

    const uint64_t ids[] = {corpus_id(0), corpus_id(1)};
    const cgrt_attribute_values sessions = {sizeof sessions, "session", (uint64_t[]){9, 0}};
    const cgrt_write_desc swap = {sizeof swap,
                                  2,
                                  ids,
                                  .attributes = &sessions,
                                  .attribute_count = 1,
                                  .mode = CGRT_WRITE_REPLACE,
                                  .user_data = &self,
                                  .before_commit = start_removal};
    MUST(cgrt_index_write(m.index, r->stream, &swap, NULL));
    MUST_SYSTEM(pthread_join(self.thread, NULL) == 0);
    model_apply(&m, &swap);
    for (uint64_t row = 0; row < ROWS; row++)
        m.present[row] = m.attributes[0][row] >= 5;
    ok(index_matches(&m, m.index, r->stream), "the filter sees a write that it waited for");
    ok(self.listed == self.removed && self.removed, "the commit hook can list the rows that go");
    cgrt_stream_destroy(self.stream);
    model_free(&m);
}

static void run(rig *r)
{
    test_random_filters(r);
    test_refusals(r);
    test_one_transaction(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
