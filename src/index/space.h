// One space of an index: its vectors, and their codes if its kind has any.
#ifndef CG_INDEX_SPACE_H
#define CG_INDEX_SPACE_H

#include "index/column.h"
#include "index/schema.h"
#include "index/slots.h"
#include "index/vectors.h"

#include <cgrt/index_schema.h>

enum {
    CG_ROWS_COLUMN,
    CG_SPANS_COLUMN,
    CG_CODEBOOK_COLUMN,
    CG_BASIS_COLUMN,
    CG_FIRST_CODE_COLUMN,
    CG_SPACE_COLUMNS = CG_FIRST_CODE_COLUMN + CG_CODE_COLUMNS
};

typedef enum cg_basis_choice {
    CG_BASIS_BY_SAMPLE,
    CG_BASIS_NONE,
    CG_BASIS_AXES,
    CG_BASIS_CENTRES
} cg_basis_choice;

// Codes against a new codebook and basis, which no snapshot shows until every row has them.
typedef struct cg_shadow {
    // NULL unless the space is being recoded.
    cg_area *codebook;
    // NULL once the basis is settled. Only then are any rows coded.
    struct cg_training *training;
    // Than the space's own codes. Otherwise it is dropped when its training ends.
    bool is_better;
    cg_column basis;
    bool has_steep_axes;
    cg_column codes[CG_CODE_COLUMNS];
    // The live slots below this have their codes.
    uint64_t end;
} cg_shadow;

typedef struct cg_space {
    const cg_kind_traits *kind;
    cg_space_shape shape;
    uint32_t number;
    // The slots' `presence` says which have a vector.
    bool is_optional;
    // CG_SPACE_COLUMNS of the table's.
    cg_column *columns;
    // Only the kinds with offsets look at the first, and only the sparse one at the second.
    struct cg_tokens *tokens;
    struct cg_kept_postings *postings;
    // The rest is for kinds with codes.
    uint32_t codebook_bytes;
    bool has_steep_axes;
    cg_shadow shadow;
    // Rows added, rewritten or removed since a codebook was last tried.
    uint64_t changes;
    // Its rows have not been tried for a basis, however few of them have changed.
    bool awaits_training;
    // For tests. Such a basis is made whatever the rows are like, and is left to go stale.
    cg_basis_choice fixed_basis;
} cg_space;

// `space` is zeroed, and is to be closed in any case. Its columns stay the table's to destroy.
cgrt_error *cg_space_open(cg_space *space, cg_column *columns, const cg_schema *schema,
                          uint32_t number);
void cg_space_close(cg_space *space);

cg_vectors cg_space_vectors(const cg_space *space);
cg_space_view cg_space_view_of(const cg_space *space);

// The rest is for kinds with codes.
cgrt_error *cg_space_open_codes(cg_space *space);
uint64_t cg_space_code_bytes(const cg_space *space);
cg_codes cg_shadow_codes(const cg_space *space);

// These two take slots of a write, among which may be CG_NO_SLOT.
// The first replaces the codebook and the basis, for a write after which no other row is live.
cgrt_error *cg_space_train(cg_space *space, cg_index_work *work, const cg_slots *table,
                           uint64_t count, const uint32_t *slots);
cgrt_error *cg_space_encode(cg_space *space, cg_index_work *work, uint64_t count,
                            const uint32_t *slots);

// Takes the mean of a sample of the so many live vectors below slot `end`. Begins a shadow if that
// is worth it or forced, or if a basis might be.
cgrt_error *cg_space_begin_recoding(cg_space *space, cg_index_work *work, const cg_slots *slots,
                                    uint64_t end, uint64_t vectors, bool forced);

// Drops a shadow that has turned out to be no better. Returns whether rows are to be coded.
bool cg_space_settle_shadow(cg_space *space);

// Extends the shadow up to slot `end`.
cgrt_error *cg_space_recode(cg_space *space, cg_index_work *work, const cg_slots *slots,
                            uint64_t end);

// Makes the shadow the space's codes, on trial like any change to a column.
void cg_space_adopt_shadow(cg_space *space);

// No work may be using it.
void cg_space_drop_shadow(cg_space *space);

#endif
