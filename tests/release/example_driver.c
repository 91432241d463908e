// Runs a function of the manual on a small index, and prints the hits that it leaves. manual.py
// puts the function before this text, and defines CALL and SPACE_COUNT.
#include <cgrt/cgrt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#ifndef CALL
#define CALL NULL
#define SPACE_COUNT 1
#endif

enum { ROWS = 4, MOST_HITS = 100 };

// What a function may ask for, by the names of its parameters.
typedef struct arguments {
    cgrt_context *context;
    cgrt_stream *stream;
    cgrt_index *index;
    cgrt_query_desc query;
    const cgrt_search_desc *desc;
    const float *queries, *text, *code, *tokens;
    uint64_t token_count;
    uint64_t shortlist[MOST_HITS];
    uint64_t ids[MOST_HITS];
    float scores[MOST_HITS];
    cgrt_hits **hits;
} arguments;

// The spaces "text", "code" and "words", or only the first. Each holds the same vectors.
static cgrt_error *make_index(arguments *given, uint64_t space_count)
{
    cgrt_space_config spaces[3];
    cgrt_space_rows rows[3];
    for (int i = 0; i < 3; i++) {
        cgrt_space_config_init(&spaces[i], sizeof *spaces);
        cgrt_space_rows_init(&rows[i], sizeof *rows);
        spaces[i].name = rows[i].space = (const char *[]){"text", "code", "words"}[i];
        spaces[i].dim = 2;
        static const float values[ROWS][2] = {{1, 0}, {1, 1}, {0, 1}, {2, 3}};
        rows[i].values = values;
    }
    spaces[2].flags = CGRT_SPACE_TOKENS;
    rows[2].token_offsets = (const uint64_t[]){0, 1, 2, 3, 4};
    const char *const names[] = {"session"};
    const cgrt_index_schema schema = {sizeof schema, .spaces = spaces, .space_count = space_count,
                                      .attributes = names, .attribute_count = 1};
    CGRT_CHECK(cgrt_index_create_with_schema(given->context, &schema, &given->index));
    cgrt_write_desc write;
    cgrt_write_desc_init(&write, sizeof write);
    write.count = ROWS;
    write.ids = (const uint64_t[]){10, 20, 30, 40};
    write.spaces = rows;
    write.space_count = space_count;
    CGRT_CHECK(cgrt_index_write(given->index, given->stream, &write, NULL));
    remove("corpus.index");
    return cgrt_index_save(given->index, given->stream, "corpus.index", NULL, NULL);
}

static cgrt_error *print_hits(const arguments *given)
{
    for (int i = 0; i < ROWS && given->ids[i] != UINT64_MAX; i++)
        printf("hit %" PRIu64 "\n", given->ids[i]);
    if (!*given->hits)
        return NULL;
    cgrt_hits_info lists;
    cgrt_hits_info_init(&lists, sizeof lists);
    CGRT_CHECK(cgrt_hits_get_info(*given->hits, &lists));
    for (uint64_t i = 0; i < lists.query_count; i++)
        printf("%" PRIu64 " hits, first %" PRIu64 "\n", lists.limits[i + 1] - lists.limits[i],
               lists.ids[lists.limits[i]]);
    return NULL;
}

static cgrt_error *drive(uint64_t space_count)
{
    const float vector[] = {2, 3};
    cgrt_hits *hits = NULL;
    cgrt_search_desc desc;
    cgrt_search_desc_init(&desc, sizeof desc);
    desc.query_count = 1;
    desc.k = ROWS;
    arguments given = {.desc = &desc, .token_count = 1, .shortlist = {10, 30}, .hits = &hits};
    given.queries = given.text = given.code = given.tokens = vector;
    CGRT_CHECK(cgrt_context_create(NULL, &given.context));
    CGRT_CHECK(cgrt_stream_get(given.context, CGRT_ROLE_SIMILARITY, &given.stream));
    CGRT_CHECK(make_index(&given, space_count));

    cgrt_space_queries text;
    cgrt_space_queries_init(&text, sizeof text);
    text.space = "text";
    text.values = vector;
    cgrt_query_desc_init(&given.query, sizeof given.query);
    given.query.query_count = given.query.space_count = 1;
    given.query.k = ROWS;
    given.query.spaces = &text;
    // So that the index has a search profile.
    CGRT_CHECK(
        cgrt_index_query(given.index, given.stream, &given.query, given.ids, given.scores, NULL));
    CGRT_CHECK(cgrt_stream_synchronize(given.stream));
    memset(given.ids, 0xFF, sizeof given.ids);

    CGRT_CHECK(CALL);
    CGRT_CHECK(cgrt_stream_synchronize(given.stream));
    CGRT_CHECK(print_hits(&given));
    cgrt_hits_destroy(hits);
    cgrt_index_destroy(given.index);
    cgrt_stream_destroy(given.stream);
    cgrt_context_destroy(given.context);
    return NULL;
}

int main(void)
{
#ifdef MPI_VERSION
    MPI_Init(NULL, NULL);
#endif
    cgrt_error *error = drive(SPACE_COUNT);
    fputs(cgrt_error_get_message(error), stderr);
#ifdef MPI_VERSION
    MPI_Finalize();
#endif
    return error != NULL;
}
