/* What each row of an index holds: vectors in named spaces, and attributes. */
#ifndef CGRT_INDEX_SCHEMA_H
#define CGRT_INDEX_SCHEMA_H

#include <cgrt/index.h>

CGRT_BEGIN_DECLS

#define CGRT_INDEX_MAX_SPACES 32
#define CGRT_INDEX_MAX_ATTRIBUTES 32
/** The most vectors that a row has in a token space, and that a query has. */
#define CGRT_INDEX_MAX_TOKENS 4096
/** A sparse space's largest `dim`, and the most terms that a row or a query has there. */
#define CGRT_INDEX_MAX_SPARSE_DIM 4294967295
#define CGRT_INDEX_MAX_TERMS 65536
/** The most bytes in the name of a space or an attribute. */
#define CGRT_INDEX_MAX_NAME 63

/** Where a space keeps its rows. Its codes are always on the device. */
typedef uint32_t cgrt_placement;
#define CGRT_PLACEMENT_DEVICE 0
/** The device then holds a byte for each value. It changes nothing on the CPU backend. */
#define CGRT_PLACEMENT_HOST 1

/** A row holds 0 to CGRT_INDEX_MAX_TOKENS vectors of this space, and is scored by MaxSim. */
#define CGRT_SPACE_TOKENS 1
/**
 * A row may have no vector in this space. It is then no hit of the space, nor of a sum that weights
 * it. A token space and a sparse one may always be left empty, and drop this flag.
 */
#define CGRT_SPACE_OPTIONAL 2
/**
 * A row holds 0 to CGRT_INDEX_MAX_TERMS distinct terms below `dim`, each with an fp32 weight. The
 * metric is dot or cosine. A row that shares no term with a query is no hit of the space, and
 * counts as 0 in a sum of several spaces and in cgrt_index_score(). A weight of 0 shares nothing.
 */
#define CGRT_SPACE_SPARSE 4

/** One kind of vector. */
typedef struct cgrt_space_config {
    uint64_t struct_size;
    /** UTF-8 without control characters. NULL or "" is cgrt_index_create()'s unnamed space. */
    const char *name;
    /** 1 to CGRT_INDEX_MAX_DIM or, if it is sparse, _MAX_SPARSE_DIM. It has no default. */
    uint64_t dim;
    /** CGRT_METRIC_COSINE by default. */
    cgrt_metric metric;
    /** CGRT_DTYPE_F32, the default, _F16 or _BF16. */
    cgrt_dtype storage;
    /** CGRT_PLACEMENT_DEVICE by default. */
    cgrt_placement placement;
    /** Any of the CGRT_SPACE_ flags; none by default. */
    uint32_t flags;
} cgrt_space_config;

/** Fills in the defaults; `size` is sizeof *config. */
CGRT_API void cgrt_space_config_init(cgrt_space_config *config, uint64_t size);

/**
 * How an attribute's values compare. Wherever a call takes or gives a value as a uint64_t, that
 * holds the 8 bytes of the attribute's own type. A value that was never set is 0.
 */
typedef uint32_t cgrt_attribute_type;
#define CGRT_ATTRIBUTE_UINT64 0
#define CGRT_ATTRIBUTE_INT64 1
/** A double. NaN is refused, and minus zero is stored as zero. */
#define CGRT_ATTRIBUTE_FLOAT64 2

/** In every array of sized structs, the elements lie the first one's `struct_size` apart. */
typedef struct cgrt_index_schema {
    uint64_t struct_size;
    /** 1 to CGRT_INDEX_MAX_SPACES, with distinct names. */
    const cgrt_space_config *spaces;
    uint64_t space_count;
    /** Up to CGRT_INDEX_MAX_ATTRIBUTES columns of numbers, named like spaces but never "". */
    const char *const *attributes;
    uint64_t attribute_count;
    /** One for each attribute, or NULL if all are CGRT_ATTRIBUTE_UINT64. */
    const cgrt_attribute_type *attribute_types;
} cgrt_index_schema;

/** Fills in the defaults; `size` is sizeof *schema. */
CGRT_API void cgrt_index_schema_init(cgrt_index_schema *schema, uint64_t size);

/**
 * Makes an empty index with these spaces and attributes, and keeps the context alive for it. The
 * schema is not used after the call.
 *
 * A call that takes vectors but names no space means the only space, or else the unnamed one.
 * Fails with CGRT_ERROR_INVALID_ARGUMENT for a schema past a limit. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_create_with_schema(cgrt_context *context,
                                                                 const cgrt_index_schema *schema,
                                                                 cgrt_index **index);

/**
 * Describes an index as it is now. The arrays and names belong to it, and stay as they are for as
 * long as it lasts. If it grows, a later call gives the same spaces and attributes first, and then
 * the new ones. The spaces have this library's `struct_size`. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_schema(cgrt_index *index,
                                                         cgrt_index_schema *schema);

CGRT_END_DECLS

#endif
