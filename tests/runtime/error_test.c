#include "support/tap.h"

#include <stdio.h>
#include <string.h>

static cgrt_error *two_steps(int32_t first, int *steps_done)
{
    CGRT_CHECK(cgrt_error_from_cuda(first, "first step"));
    ++*steps_done;
    return NULL;
}

static void test_categories(void)
{
    static const struct {
        int32_t code;
        cgrt_category category;
        bool recoverable;
    } cases[] = {
        {1, CGRT_CATEGORY_INVALID_ARGUMENT, false},
        {2, CGRT_CATEGORY_MEMORY, true},
        {3, CGRT_CATEGORY_DEVICE, false},
        {9, CGRT_CATEGORY_LAUNCH, false},
        {100, CGRT_CATEGORY_DEVICE, false},
        {301, CGRT_CATEGORY_IO, false},
        {400, CGRT_CATEGORY_INVALID_ARGUMENT, false},
        {600, CGRT_CATEGORY_SYNCHRONIZATION, true},
        {701, CGRT_CATEGORY_LAUNCH, false},
        {909, CGRT_CATEGORY_SYNCHRONIZATION, true},
        {999, CGRT_CATEGORY_UNKNOWN, false},
        {-5, CGRT_CATEGORY_UNKNOWN, false},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        cgrt_error *error = cgrt_error_from_cuda(cases[i].code, NULL);
        ok(cgrt_category_from_cuda(cases[i].code) == cases[i].category &&
               cgrt_error_get_category(error) == cases[i].category &&
               cgrt_error_is_recoverable(error) == cases[i].recoverable &&
               !cgrt_error_is_fatal(error),
           "CUDA error %d is %s", cases[i].code, cgrt_category_get_name(cases[i].category));
        cgrt_error_destroy(error);
    }
    static const int32_t poisoning[] = {214, 220, 226, 700, 702, 710, 714, 715,
                                        716, 717, 718, 719, 721, 810, 911};
    bool fatal = true;
    for (size_t i = 0; i < COUNT(poisoning); i++) {
        cgrt_error *error = cgrt_error_from_cuda(poisoning[i], NULL);
        fatal &= cgrt_error_is_fatal(error) && !cgrt_error_is_recoverable(error) &&
                 strstr(cgrt_error_get_message(error), "fatal");
        cgrt_error_destroy(error);
    }
    ok(fatal, "an error that poisons the context is fatal, and never recoverable");
}

int main(void)
{
    cgrt_error *error = cgrt_error_from_cuda(2, "loading 100%s of the index");
    ok(cgrt_error_get_code(error) == CGRT_ERROR_OUT_OF_MEMORY &&
           cgrt_error_get_native_code(error) == 2 &&
           cgrt_error_get_native_domain(error) == CGRT_DOMAIN_CUDA,
       "an error keeps its native code and domain");
    ok(strcmp(cgrt_error_get_context(error), "loading 100%s of the index") == 0 &&
           strcmp(cgrt_error_get_message(error),
                  "loading 100%s of the index: out of memory (CUDA error 2)") == 0,
       "its context stays text, and leads the message");
    cgrt_error_destroy(error);

    ok(!cgrt_error_from_cuda(0, "fine") && cgrt_error_get_code(NULL) == CGRT_OK &&
           cgrt_error_get_category(NULL) == CGRT_CATEGORY_NONE && !*cgrt_error_get_message(NULL) &&
           !cgrt_error_is_recoverable(NULL),
       "NULL is success");
    error = cgrt_context_create(NULL, NULL);
    ok(strcmp(cgrt_error_get_context(error), "cgrt_context_create") == 0 &&
           is_invalid(error, "cgrt_context_create: context is NULL"),
       "a library error names its function");

    error = cgrt_error_create(CGRT_ERROR_TIMEOUT, CGRT_DOMAIN_ERRNO, 110, "mine", "100%s late");
    ok(cgrt_error_is_recoverable(error) && cgrt_error_get_native_code(error) == 110 &&
           fails_with(error, CGRT_ERROR_TIMEOUT, "mine: 100%s late") &&
           !cgrt_error_create(CGRT_OK, CGRT_DOMAIN_NONE, 0, NULL, NULL),
       "a caller can make an error of its own");

    int steps_done = 0;
    ok(is_invalid(two_steps(1, &steps_done), "first step") && steps_done == 0 &&
           !two_steps(0, &steps_done) && steps_done == 1,
       "CGRT_CHECK returns early on an error only");
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", CGRT_VERSION_MAJOR, CGRT_VERSION_MINOR,
             CGRT_VERSION_PATCH);
    ok(strcmp(cgrt_version(), version) == 0, "the library has the version of its headers");
    test_categories();
    return tap_done();
}
