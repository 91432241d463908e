// The selftest passes on a sound library, and finds each kind of fault in an unsound one. This
// program stands between the two: its own definitions below win over the library's.
#include "selftest_capture.h"
#include "support/rig.h"

#include <dlfcn.h>
#include <string.h>

static bool faulty;

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

// Adds 30 times the tolerance.
static cgrt_error *nudge(cgrt_stream *stream, float *place)
{
    float value = 0;
    CGRT_CHECK(cgrt_memory_copy(stream, &value, place, sizeof value));
    value += 3e-4F;
    return faulty ? cgrt_memory_copy(stream, place, &value, sizeof value) : NULL;
}

cgrt_error *cgrt_similarity_compute(cgrt_stream *stream, const cgrt_similarity_desc *desc,
                                    const void *queries, const float *query_norms,
                                    const void *corpus, const float *corpus_norms, void *scores)
{
    CGRT_CHECK(REAL(cgrt_similarity_compute)(stream, desc, queries, query_norms, corpus,
                                             corpus_norms, scores));
    return nudge(stream, (float *)scores + desc->query_count * desc->corpus_count - 1);
}

cgrt_error *cgrt_hopfield_compute(cgrt_stream *stream, const cgrt_hopfield_desc *desc,
                                  const void *queries, const void *patterns, void *output,
                                  void *attention, float *energies)
{
    cgrt_hopfield_desc changed = *desc;
    changed.pattern_count -= faulty ? 100 : 0;
    return REAL(cgrt_hopfield_compute)(stream, &changed, queries, patterns, output, attention,
                                       energies);
}

cgrt_error *cgrt_fusion_run(cgrt_fusion *fusion, cgrt_stream *stream, const cgrt_fusion_desc *desc,
                            const void *input, void *output)
{
    if (faulty)
        return cgrt_error_create(CGRT_ERROR_LAUNCH, CGRT_DOMAIN_NONE, 0, "fusion", "no launch");
    return REAL(cgrt_fusion_run)(fusion, stream, desc, input, output);
}

// Loses the second half of the rows.
cgrt_error *cgrt_index_add(cgrt_index *index, cgrt_stream *stream, uint64_t count,
                           const uint64_t *ids, const void *vectors, uint64_t ld)
{
    return REAL(cgrt_index_add)(index, stream, faulty ? count / 2 : count, ids, vectors, ld);
}

cgrt_error *cgrt_memory_copy_async(cgrt_stream *stream, void *destination, const void *source,
                                   uint64_t bytes)
{
    return REAL(cgrt_memory_copy_async)(stream, destination, source, bytes - (faulty ? 4 : 0));
}

cgrt_error *cgrt_memory_fill(cgrt_stream *stream, void *destination, uint8_t value, uint64_t bytes)
{
    return REAL(cgrt_memory_fill)(stream, destination, faulty && value == 3 ? 4 : value, bytes);
}

// Returns the exit status.
static int run_into(char *text, size_t size)
{
    cgrt_context *context = NULL;
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CPU;
    MUST(cgrt_context_create(&config, &context));
    return capture_selftest(context, text, size);
}

int main(void)
{
    static char text[16 * KIB];
    ok(run_into(text, sizeof text) == 0 && !strstr(text, "FAILED") &&
           strstr(text, "\nok      cpu      search by l2"),
       "a sound library passes");
    faulty = true;
    ok(run_into(text, sizeof text) == 1, "an unsound one gives exit status 1");
    ok(strstr(text, "\nFAILED") && !strstr(text, "\nok "),
       "a wrong score, a lost row, a failed call and a wrong byte each fail their check");
    ok(strstr(text, "no launch") != NULL, "the report has a failed call's message");
    return tap_done();
}
