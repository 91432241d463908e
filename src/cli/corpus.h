// What the commands on an index share: its rows, its file, and the options of a search.
#ifndef CG_CLI_CORPUS_H
#define CG_CLI_CORPUS_H

#include "cli/cli.h"

typedef struct number_list {
    // Of its file, for messages.
    const char *name;
    uint64_t count;
    // Never NULL. The caller frees it.
    uint64_t *values;
} number_list;

number_list id_list_read(const char *path);
number_list named_id_list_read(const char *path, const char *name);

// Each value is the 8 bytes of the type.
number_list value_list_read(const char *path, cgrt_attribute_type type);
bool parse_value(const char *text, cgrt_attribute_type type, uint64_t *value);

typedef struct attribute_type {
    const char *name;
    // What a value must be, for messages.
    const char *range;
    // As in element_type.
    char kind;
} attribute_type;

extern const attribute_type known_types[CGRT_ATTRIBUTE_FLOAT64 + 1];

// One use of --attribute.
typedef struct given_attribute {
    char name[CGRT_INDEX_MAX_NAME + 1];
    // A file or a column; NULL for the column of the attribute's name.
    const char *path;
    bool has_type;
    cgrt_attribute_type type;
} given_attribute;

// Returns how many there are.
unsigned given_attributes(const arguments *given,
                          given_attribute attributes[CGRT_INDEX_MAX_ATTRIBUTES]);

// An index that lacks the attribute gains it, if its type is given.
cgrt_attribute_type attribute_type_in(cgrt_index *index, cgrt_stream *stream,
                                      const given_attribute *attribute);

cgrt_index_schema schema_of(cgrt_index *index);

// One of the processes that search a corpus together, each a part of it. The first prints.
typedef struct searcher {
    uint64_t part;
    uint64_t parts;
    int32_t device;
    cgrt_index *(*load)(cgrt_stream *stream, const cgrt_load_desc *desc);
    // Done on return.
    void (*search)(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                   uint64_t *ids, float *scores);
    // NULL for a process that is alone.
    void (*wait_for_all)(void);
} searcher;

extern const searcher searcher_alone;

void search_as(const searcher *self, const arguments *given);

extern const char *const metric_names[];
extern const char *const storage_names[];

// Writes a process's part of a file's rows, with --ids and --attribute, and closes the file.
// Without --ids or ids of the file's own, they count up from `first_id`.
void corpus_write(const searcher *self, const session *work, const arguments *given, input *source,
                  cgrt_index *index, uint64_t first_id);

// A new index of those rows.
cgrt_index *corpus_build(const searcher *self, const session *work, const arguments *given,
                         input *source);

cgrt_index *corpus_load(const searcher *self, const session *work, const arguments *given);

// Loads or builds the first file. `queries`, unless NULL, must have its columns.
cgrt_index *corpus_open(const searcher *self, const session *work, const arguments *given,
                        const input *queries);

// The space that --space names, or else the only or the unnamed one.
const cgrt_space_config *corpus_space(cgrt_index *index, const arguments *given);

// A space whose rows are single vectors, as those of a file are, and which has the file's columns.
void corpus_require_fit(const cgrt_space_config *space, const arguments *given,
                        const input *vectors);

// "dense", "optional", "tokens" or "sparse".
const char *space_kind_name(const cgrt_space_config *space);

typedef struct condition_list {
    uint64_t count;
    cgrt_condition entries[2 * CGRT_SEARCH_MAX_CONDITIONS];
} condition_list;

// Adds the expression of one --where. The list then points to the schema's names.
void condition_list_add(condition_list *list, const char *text, const cgrt_index_schema *schema);
void condition_list_free(condition_list *list);

// What the filters and the options of a search ask for. It points into itself.
typedef struct query_options {
    cgrt_query_desc desc;
    cgrt_space_queries space;
    condition_list conditions;
} query_options;

// The conditions come second, since the index says what their names and values mean.
void query_options_read(query_options *query, const arguments *given);
void query_options_read_conditions(query_options *query, const arguments *given, cgrt_index *index);
void query_options_free(query_options *query);

#endif
