// The kinds of space. Each is a row of operations, in a file of its own. Code outside those files
// reads a field of the row, or switches on the kind with no default, so that a new one is noticed.
#ifndef CG_INDEX_KIND_H
#define CG_INDEX_KIND_H

#include <cgrt/index_schema.h>

typedef enum cg_space_kind { CG_SPACE_DENSE, CG_SPACE_TOKENS, CG_SPACE_SPARSE } cg_space_kind;

struct cg_space;
struct cg_write;
struct cg_writer;

// The vectors in a space's column of rows: how many are in use, and one past the last of those.
typedef struct cg_vector_extent {
    uint64_t used;
    uint64_t end;
} cg_vector_extent;

// A row lists its fields by position, so that the compiler refuses one that leaves some out.
typedef struct cg_kind_traits {
    // For messages: what a row holds, and the call that reads it.
    const char *holds;
    const char *getter;
    // A row has any number of vectors, so callers and files give offsets, and views have spans.
    bool has_offsets;
    uint32_t most_items;
    // Searches prune by codes, which writes make and upkeep renews.
    bool has_codes;
    // A new row may be given nothing.
    bool is_optional;

    // Lays out the space's columns.
    cgrt_error *(*open)(struct cg_space *space);
    // `slots` is one past the last slot in use.
    cg_vector_extent (*extent)(const struct cg_space *space, uint64_t slots);
    // Gives the new slots of a write what its old ones hold.
    cgrt_error *(*carry)(struct cg_write *write, struct cg_space *space);

    // The rest are NULL if the vectors simply lie at their slots.

    void (*close)(struct cg_space *space);
    // Makes room for so many slots, of which the first `used` may be taken, or gives back the rest.
    cgrt_error *(*fit_slots)(struct cg_space *space, uint64_t slots, uint64_t used);
    void (*take_slot)(struct cg_space *space, uint32_t slot);
    // The write that was to replace the slot has failed.
    void (*revive_slot)(struct cg_space *space, uint32_t slot);
    void (*free_slot)(struct cg_space *space, uint32_t slot);
    // Takes room for the vectors that a write is about to give.
    cgrt_error *(*place)(struct cg_write *write, struct cg_space *space, const uint64_t *offsets);
    // Each lists up to `most` slots to rewrite, and returns how many. The first finds those that
    // would move down into holes. If there are none, the second finds those that keep holes apart.
    uint64_t (*list_stragglers)(struct cg_space *space, uint64_t most, uint32_t *slots);
    uint64_t (*list_obstacles)(struct cg_space *space, uint64_t most, uint32_t *slots);
    // Upkeep of the kind's own: one transaction, if any is due. With `thorough`, anything is.
    cgrt_error *(*renew)(struct cg_writer *writer, struct cg_space *space, bool thorough,
                         bool *renewed);
} cg_kind_traits;

extern const cg_kind_traits cg_dense_kind;
extern const cg_kind_traits cg_token_kind;
extern const cg_kind_traits cg_sparse_kind;

static inline const cg_kind_traits *cg_traits_of_kind(cg_space_kind kind)
{
    switch (kind) {
    case CG_SPACE_DENSE:
        return &cg_dense_kind;
    case CG_SPACE_TOKENS:
        return &cg_token_kind;
    case CG_SPACE_SPARSE:
        return &cg_sparse_kind;
    }
    __builtin_unreachable();
}

#endif
