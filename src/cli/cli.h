// What the subcommands of `cgrt` share. They use the public API only, and stop at the first error.
#ifndef CG_CLI_CLI_H
#define CG_CLI_CLI_H

#include "cli/vector_file.h"

#include <cgrt/cgrt.h>
#include <inttypes.h>
#include <stdio.h>

typedef enum option_id {
    OPTION_BACKEND,
    OPTION_OUTPUT,
    OPTION_JSON,
    OPTION_EPSILON,
    OPTION_BETA,
    OPTION_STEPS,
    OPTION_ATTENTION,
    OPTION_DIMS,
    OPTION_GATES,
    OPTION_WEIGHTS,
    OPTION_LIMIT,
    OPTION_SVG,
    OPTION_K,
    OPTION_METRIC,
    OPTION_STORAGE,
    OPTION_SELECT,
    OPTION_DIM,
    OPTION_IDS,
    OPTION_ATTRIBUTE,
    OPTION_ROWS,
    OPTION_SPACE,
    OPTION_WHERE,
    OPTION_AMONG,
    OPTION_EXCLUDE,
    OPTION_THRESHOLD,
    OPTION_GROUP_BY,
    OPTION_FROM_SPACE,
    OPTION_UPSERT,
    OPTION_MISSING_OK,
    OPTION_COUNT
} option_id;

typedef struct option_use {
    option_id option;
    const char *value;
} option_use;

typedef struct arguments {
    const char *files[2];
    // The last value of each: NULL if not given, and "" for a switch that was.
    const char *options[OPTION_COUNT];
    // Every option in the order given, for those that may be repeated.
    option_use *uses;
    unsigned use_count;
} arguments;

#define BIT(option) (1U << OPTION_##option)
// The options of every command that reads vectors.
#define READING (BIT(SELECT) | BIT(DIM))
// Of those that put rows into an index, that choose rows, and that search.
#define INDEXING (READING | BIT(IDS) | BIT(ATTRIBUTE) | BIT(ROWS) | BIT(SPACE))
#define FILTERING (BIT(WHERE) | BIT(AMONG) | BIT(EXCLUDE))
#define SEARCHING \
    (INDEXING | FILTERING | BIT(METRIC) | BIT(K) | BIT(THRESHOLD) | BIT(JSON) | BIT(OUTPUT))
_Static_assert(OPTION_COUNT <= 32, "a set of options is the bits of an unsigned");

typedef struct command {
    const char *name;
    void (*run)(const arguments *given);
    unsigned files;
    unsigned required;
    unsigned optional;
    const char *usage;
    const char *summary;
} command;

// clang-format off
#define SEARCH_COMMAND(run) \
    {"search", run, 2, 0, SEARCHING | BIT(GROUP_BY), \
     "CORPUS QUERIES [-k 10] [--metric cosine|dot|l2] [FILTERS] [--json] [-o FILE]", \
     "The exact best rows for each query; CORPUS is a vector file or a saved index."}
// clang-format on

extern const char *program_name;

// `commands` ends with a NULL name.
void run_command(const char *name, const command *commands, int count, char **words);

void command_info(const arguments *given);
void command_selftest(const arguments *given);
void command_similarity(const arguments *given);
void command_hopfield(const arguments *given);
void command_fuse(const arguments *given);
void command_search(const arguments *given);
void command_graph(const arguments *given);
void command_index_build(const arguments *given);
void command_index_add(const arguments *given);
void command_index_remove(const arguments *given);
void command_index_ids(const arguments *given);
void command_index_count(const arguments *given);
void command_index_info(const arguments *given);
void command_convert(const arguments *given);
void command_replay(const arguments *given);
void command_bench_memory(const arguments *given);

// If it is set, it takes over from the next two, and does not return.
extern void (*on_failure)(int status, const char *line);

// Prints one line on standard error, with whatever is not plain text escaped.
__attribute__((format(printf, 1, 2))) void complain(const char *format, ...);

// Both print one line and exit: with status 1, and 2 for a wrong command line.
_Noreturn __attribute__((format(printf, 1, 2))) void fail(const char *format, ...);
_Noreturn __attribute__((format(printf, 1, 2))) void fail_usage(const char *format, ...);
void check(cgrt_error *error);

// The error's message without the name of the function that failed.
const char *error_cause(const cgrt_error *error);
void *allocate(uint64_t count, size_t size);

double option_number(const arguments *given, option_id option, double otherwise);
uint64_t option_count(const arguments *given, option_id option, uint64_t most, uint64_t otherwise);

// The value of an option's use of that number, from 0; NULL past the last.
const char *option_repeat(const arguments *given, option_id option, unsigned number);

// The file or column that it names to be read, or NULL.
const char *option_input_path(const option_use *use);

// Whether two paths name one file, which need not exist yet.
bool is_same_output(const char *one, const char *other);

// Takes those characters off both ends of the text, in place.
char *trim(char *text, const char *padding);

// Reads a whole number below 2^64 exactly, also as spreadsheets write it: 4096.0 or 4.096E3.
bool parse_whole_number(const char *text, uint64_t *value);

// A context with one stream, and a pool that may take the whole device.
typedef struct session {
    cgrt_context *context;
    cgrt_stream *stream;
    cgrt_pool *pool;
} session;

cgrt_context *open_context(const arguments *given, int32_t device);
session session_open(const arguments *given, int32_t device);
void session_close(session *work);
float *session_floats(const session *work, uint64_t count);

// Whether the path is "-", which stands for standard input or output.
bool is_standard_stream(const char *path);

// What messages call an input.
const char *input_name(const char *path);

// A path to the same bytes that can be read in any order: a pipe is first copied to a file.
const char *input_as_file(const char *path);

typedef struct input {
    const char *name;
    vector_file file;
    // What the file itself gives, as a FAISS index does: a metric or "", and a list or NULL.
    char metric[32];
    const char *ids_path;
} input;

// Opens vectors in any format. `path` is one of the pointers in `given`.
input input_open(const arguments *given, const char *path);

// The same for rows that go into an index: the columns that --ids and --attribute name are read.
input input_open_rows(const arguments *given, const char *path);

// The file of numbers for one of those options' values: that file, or the column's copy.
const char *input_list_path(const char *list);
void input_read(input *source, uint64_t first_row, uint64_t rows, float *values);
void input_require_columns(const input *one, const input *other);

// Copies the whole file to the device, and closes it.
float *input_upload(input *source, const session *work);

// How many rows to handle at a time, so that no array of this width grows past 256 MiB.
uint64_t batch_rows(uint64_t rows, uint64_t columns);

// The same for arrays on the host, of 16 MiB.
uint64_t host_batch_rows(uint64_t rows, uint64_t columns);

// A file that appears, whole, only when it is committed. NULL and "-" are standard output.
typedef struct output {
    const char *path;
    cgrt_file_writer *writer;
    FILE *stream;
    // Of a matrix: what parts the values of a text, or 0; and whether rows start with their length.
    char separator;
    bool has_row_lengths;
} output;

// The name under which the library writes to this output.
const char *output_path(const char *path);

// The turn to change one file, which a failure also ends.
void output_lock(const char *path);
void output_unlock(void);

// Refuses a name that promises a format other than those offered, as in ".tsv .json".
void output_require_format(const char *path, const char *offered);
bool output_is_named(const char *path, const char *extension);

output output_open(const char *path);
void output_check(const output *file);
void output_commit(output *file);

// A matrix in the format of its name, or else .npy. A NULL path prints tab-separated rows.
output matrix_open(const char *path, uint64_t rows, uint64_t columns);
void matrix_write(output *file, const float *values, uint64_t rows, uint64_t columns);
void matrix_append(output *file, const session *work, const float *device_values, uint64_t rows,
                   uint64_t columns);

// A name may hold a line break or a terminal's control codes. This writes each byte of a control
// character, or of anything that is not UTF-8, as \xHH. It returns `room`, cut short if need be.
enum { ESCAPED_BYTES = 4 };
const char *escape_text(const char *text, char *room, size_t size);

typedef struct report {
    bool json;
    bool started;
} report;

// Plain text leaves out a value that is NULL.
void report_text(report *out, const char *key, const char *value);
void report_count(report *out, const char *key, uint64_t value);
void report_list(report *out, const char *key, uint64_t count, const char *const *values);
void report_counts(report *out, const char *key, uint64_t count, const uint64_t *values);
void report_end(const report *out);

double seconds_now(void);

// A cgrt_progress_callback and a cgrt_progress_hook, whose data is the name of the activity.
void show_progress(uint64_t done, uint64_t total, void *activity);
bool progress_hook(uint64_t done, uint64_t total, void *activity);
void hide_progress(void);

#endif
