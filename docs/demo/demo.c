// A small memory for an agent: finds the stored sentences nearest to some questions, and then
// recalls one from a badly damaged vector. Its one argument is the folder that holds its data.
#include <cgrt/cgrt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DIM = 384, MOST_SENTENCES = 64, LONGEST = 128, SHOWN = 2 };

typedef struct sentences {
    uint32_t count;
    char text[MOST_SENTENCES][LONGEST];
    float vectors[MOST_SENTENCES][DIM];
} sentences;

static sentences memories;
static sentences questions;

static FILE *open_data(const char *folder, const char *name, const char *extension)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%s", folder, name, extension);
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        exit(1);
    }
    return file;
}

static void load(const char *folder, const char *name, sentences *set)
{
    FILE *text = open_data(folder, name, "txt");
    FILE *vectors = open_data(folder, name, "fbin");
    while (set->count < MOST_SENTENCES && fgets(set->text[set->count], LONGEST, text))
        strtok(set->text[set->count++], "\r\n");
    uint32_t shape[2];
    if (fread(shape, sizeof shape, 1, vectors) != 1 || shape[0] != set->count || shape[1] != DIM ||
        fread(set->vectors, sizeof set->vectors[0], set->count, vectors) != set->count) {
        fprintf(stderr, "%s.fbin does not match %s.txt; run embed.py\n", name, name);
        exit(1);
    }
    fclose(text);
    fclose(vectors);
}

static cgrt_error *answer_questions(cgrt_context *context, cgrt_stream *stream)
{
    cgrt_index_config config;
    cgrt_index_config_init(&config, sizeof config);
    config.dim = DIM;
    cgrt_index *index = NULL;
    CGRT_CHECK(cgrt_index_create(context, &config, &index));
    uint64_t ids[MOST_SENTENCES * SHOWN];
    for (uint64_t i = 0; i < memories.count; i++)
        ids[i] = i;
    CGRT_CHECK(cgrt_index_add(index, stream, memories.count, ids, memories.vectors, CGRT_AUTO));

    cgrt_search_desc search;
    cgrt_search_desc_init(&search, sizeof search);
    search.query_count = questions.count;
    search.k = SHOWN;
    float scores[MOST_SENTENCES * SHOWN];
    CGRT_CHECK(cgrt_index_search(index, stream, &search, questions.vectors, ids, scores, NULL));
    CGRT_CHECK(cgrt_stream_synchronize(stream));
    for (uint32_t q = 0; q < questions.count; q++) {
        printf("\n%s\n", questions.text[q]);
        for (uint32_t rank = 0; rank < SHOWN; rank++)
            printf("  %.2f  %s\n", scores[q * SHOWN + rank], memories.text[ids[q * SHOWN + rank]]);
    }
    cgrt_index_destroy(index);
    return NULL;
}

static cgrt_error *recall_damaged(cgrt_pool *pool, cgrt_stream *stream, uint32_t chosen)
{
    struct work {
        float patterns[MOST_SENTENCES][DIM];
        float states[2][DIM];
        float attention[MOST_SENTENCES];
        float cosines[2];
    };
    static struct work host;
    memcpy(host.patterns, memories.vectors, sizeof host.patterns);
    for (uint32_t k = 0; k < DIM; k++)
        host.states[0][k] =
            (k % 4 ? 0 : memories.vectors[chosen][k]) + (k * k % 7 < 2 ? 0.02F : -0.02F);
    void *block = NULL;
    CGRT_CHECK(cgrt_pool_alloc(pool, stream, sizeof host, &block));
    CGRT_CHECK(cgrt_memory_copy(stream, block, &host, sizeof host));
    struct work *device = block;

    cgrt_hopfield_desc recall;
    cgrt_hopfield_desc_init(&recall, sizeof recall);
    recall.query_count = 1;
    recall.pattern_count = memories.count;
    recall.dim = DIM;
    recall.beta = 20;
    recall.steps = 3;
    CGRT_CHECK(cgrt_hopfield_compute(stream, &recall, device->states[0], device->patterns,
                                     device->states[1], device->attention, NULL));
    cgrt_similarity_desc compare;
    cgrt_similarity_desc_init(&compare, sizeof compare);
    compare.query_count = 2;
    compare.corpus_count = 1;
    compare.dim = DIM;
    CGRT_CHECK(cgrt_similarity_compute(stream, &compare, device->states, NULL,
                                       device->patterns[chosen], NULL, device->cosines));
    CGRT_CHECK(cgrt_memory_copy(stream, &host, block, sizeof host));

    uint32_t best = 0;
    for (uint32_t i = 1; i < memories.count; i++)
        best = host.attention[i] > host.attention[best] ? i : best;
    printf(
        "\nA vector with three quarters erased and noise added has cosine %.2f with its original.\n"
        "Hopfield retrieval brings that to %.2f, and recalls:\n  %s\n",
        host.cosines[0], host.cosines[1], memories.text[best]);
    return cgrt_pool_free(pool, stream, block);
}

static cgrt_error *run(void)
{
    cgrt_context *context = NULL;
    cgrt_stream *stream = NULL;
    cgrt_pool *pool = NULL;
    cgrt_device_info device;
    cgrt_device_info_init(&device, sizeof device);
    CGRT_CHECK(cgrt_context_create(NULL, &context));
    CGRT_CHECK(cgrt_context_get_device_info(context, &device));
    CGRT_CHECK(cgrt_stream_get(context, CGRT_ROLE_SIMILARITY, &stream));
    CGRT_CHECK(cgrt_pool_create(context, NULL, &pool));
    printf("Backend: %s, on %s\n", cgrt_backend_get_name(cgrt_context_get_backend(context)),
           device.name);
    if (cgrt_context_get_fallback_reason(context))
        printf("No GPU was used: %s\n", cgrt_context_get_fallback_reason(context));

    CGRT_CHECK(answer_questions(context, stream));
    CGRT_CHECK(recall_damaged(pool, stream, 0));
    cgrt_pool_destroy(pool);
    cgrt_stream_destroy(stream);
    cgrt_context_destroy(context);
    return NULL;
}

int main(int count, char **words)
{
    load(count > 1 ? words[1] : ".", "memories", &memories);
    load(count > 1 ? words[1] : ".", "questions", &questions);
    cgrt_error *error = run();
    if (error)
        fprintf(stderr, "%s\n", cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return error != NULL;
}
