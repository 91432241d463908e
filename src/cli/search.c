// cgrt search and cgrt graph.
#include "cli/corpus.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_BATCH_QUERIES = 1024 };

// Lists of hits, as tab-separated lines or as a JSON array.
typedef struct hit_writer {
    output file;
    bool json;
    char separator;
    uint64_t lists;
} hit_writer;

static void hits_begin(const hit_writer *out)
{
    const char *header =
        out->separator == ',' ? "query,rank,id,score\n" : "query\trank\tid\tscore\n";
    fputs(out->json ? "[" : header, out->file.stream);
}

static void write_json(const hit_writer *out, uint64_t query, uint64_t count, const uint64_t *ids,
                       const float *scores)
{
    FILE *stream = out->file.stream;
    fprintf(stream, "%s{\"query\": %" PRIu64 ", \"ids\": [", out->lists ? ",\n " : "", query);
    for (uint64_t i = 0; i < count; i++)
        fprintf(stream, "%s%" PRIu64, i ? ", " : "", ids[i]);
    fputs("], \"scores\": [", stream);
    for (uint64_t i = 0; i < count; i++)
        if (isfinite(scores[i]))
            fprintf(stream, "%s%.9g", i ? ", " : "", scores[i]);
        else
            fputs(i ? ", null" : "null", stream);
    fputs("]}", stream);
}

static void hits_write(hit_writer *out, uint64_t query, uint64_t count, const uint64_t *ids,
                       const float *scores)
{
    if (!out->lists)
        hits_begin(out);
    if (out->json)
        write_json(out, query, count, ids, scores);
    for (uint64_t i = 0; i < count && !out->json; i++)
        fprintf(out->file.stream, "%" PRIu64 "%c%" PRIu64 "%c%" PRIu64 "%c%.9g\n", query,
                out->separator, i, out->separator, ids[i], out->separator, scores[i]);
    out->lists++;
    output_check(&out->file);
}

static void hits_end(hit_writer *out)
{
    if (!out->lists)
        hits_begin(out);
    fputs(out->json ? "]\n" : "", out->file.stream);
    output_commit(&out->file);
}

static hit_writer hits_open(const arguments *given)
{
    return (hit_writer){output_open(given->options[OPTION_OUTPUT]),
                        given->options[OPTION_JSON] != NULL,
                        output_is_named(given->options[OPTION_OUTPUT], ".csv") ? ',' : '\t', 0};
}

static cgrt_hits_info lists_of(const cgrt_hits *hits)
{
    cgrt_hits_info lists;
    cgrt_hits_info_init(&lists, sizeof lists);
    check(cgrt_hits_get_info(hits, &lists));
    return lists;
}

// Frees the hits. Lists that name no row are numbered from `first_query`.
static void write_lists(hit_writer *out, cgrt_hits *hits, uint64_t first_query)
{
    const cgrt_hits_info lists = lists_of(hits);
    for (uint64_t i = 0; i < lists.query_count; i++) {
        uint64_t start = lists.limits[i];
        hits_write(out, lists.query_ids ? lists.query_ids[i] : first_query + i,
                   lists.limits[i + 1] - start, lists.ids + start, lists.scores + start);
    }
    cgrt_hits_destroy(hits);
}

static bool wants_every_hit(const arguments *given)
{
    return given->options[OPTION_THRESHOLD] && !given->options[OPTION_K];
}

static _Noreturn void refuse_too_many_hits(void)
{
    fail("a query has %d hits or more within the threshold; tighten it, or give -k",
         CGRT_SEARCH_MAX_K);
}

static cgrt_index *load_whole(cgrt_stream *stream, const cgrt_load_desc *desc)
{
    cgrt_index *index = NULL;
    check(cgrt_index_load_from(stream, desc, NULL, &index));
    return index;
}

static void search_alone(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                         uint64_t *ids, float *scores)
{
    check(cgrt_index_query(index, stream, desc, ids, scores, NULL));
    check(cgrt_stream_synchronize(stream));
}

const searcher searcher_alone = {0, 1, CGRT_DEVICE_AUTO, load_whole, search_alone, NULL};

static uint64_t count_hits(const input *queries, uint64_t query, uint64_t k, const uint64_t *ids,
                           const float *scores)
{
    uint64_t count = 0;
    while (count < k && ids[count] != UINT64_MAX)
        count++;
    if (!count && isnan(scores[0]))
        complain("%s: row %" PRIu64 " holds a NaN or an infinity, so it has no hits", queries->name,
                 query);
    return count;
}

void search_as(const searcher *self, const arguments *given)
{
    query_options query;
    query_options_read(&query, given);
    input queries = input_open(given, given->files[1]);
    uint64_t rows = queries.file.rows;
    // Shards and groups have no search by range. Before one, the best hit shows bad queries.
    const bool by_range = wants_every_hit(given) && self->parts == 1 && !query.desc.group_by;
    if (wants_every_hit(given))
        query.desc.k = by_range ? 1 : CGRT_SEARCH_MAX_K;
    uint64_t k = query.desc.k;
    hit_writer out = self->part == 0 ? hits_open(given) : (hit_writer){0};
    session work = session_open(given, self->device);
    const float *values = input_upload(&queries, &work);
    cgrt_index *index = corpus_open(self, &work, given, &queries);
    query_options_read_conditions(&query, given, index);

    uint64_t batch = host_batch_rows(rows < MOST_BATCH_QUERIES ? rows : MOST_BATCH_QUERIES, k);
    uint64_t *ids = allocate(batch * k, sizeof *ids);
    float *scores = allocate(batch * k, sizeof *scores);
    if (self->wait_for_all)
        self->wait_for_all();
    for (uint64_t first = 0; first < rows; first += batch) {
        query.desc.query_count = rows - first < batch ? rows - first : batch;
        query.space.values = values + first * queries.file.columns;
        self->search(index, work.stream, &query.desc, ids, scores);
        for (uint64_t i = 0; wants_every_hit(given) && !by_range && i < query.desc.query_count; i++)
            if (ids[i * k + k - 1] != UINT64_MAX)
                refuse_too_many_hits();
        if (self->part != 0)
            continue;
        hide_progress();
        for (uint64_t i = 0; i < query.desc.query_count; i++) {
            uint64_t count = count_hits(&queries, first + i, k, ids + i * k, scores + i * k);
            if (!by_range)
                hits_write(&out, first + i, count, ids + i * k, scores + i * k);
        }
        if (by_range) {
            cgrt_hits *hits = NULL;
            check(cgrt_index_range_query(index, work.stream, &query.desc, &hits));
            write_lists(&out, hits, first);
        }
        show_progress(first + query.desc.query_count, rows, "searching");
    }
    if (self->part == 0)
        hits_end(&out);
    free(ids);
    free(scores);
    query_options_free(&query);
    cgrt_index_destroy(index);
    session_close(&work);
}

void command_search(const arguments *given)
{
    search_as(&searcher_alone, given);
}

static bool has_full_list(const cgrt_hits *hits, uint64_t k)
{
    const cgrt_hits_info lists = lists_of(hits);
    for (uint64_t i = 0; i < lists.query_count; i++)
        if (lists.limits[i + 1] - lists.limits[i] == k)
            return true;
    return false;
}

void command_graph(const arguments *given)
{
    query_options query;
    query_options_read(&query, given);
    hit_writer out = hits_open(given);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = corpus_open(&searcher_alone, &work, given, NULL);
    query_options_read_conditions(&query, given, index);
    cgrt_hits *hits = NULL;
    for (uint64_t *k = &query.desc.k;;
         *k = *k < CGRT_SEARCH_MAX_K / 8 ? *k * 8 : CGRT_SEARCH_MAX_K) {
        check(cgrt_index_neighbour_graph(index, work.stream, &query.desc, progress_hook, "linking",
                                         &hits));
        if (!wants_every_hit(given) || !has_full_list(hits, *k))
            break;
        cgrt_hits_destroy(hits);
        if (*k == CGRT_SEARCH_MAX_K)
            refuse_too_many_hits();
    }
    hide_progress();
    write_lists(&out, hits, 0);
    hits_end(&out);
    query_options_free(&query);
    cgrt_index_destroy(index);
    session_close(&work);
}
