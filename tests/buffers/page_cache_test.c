// The guess whether a file is cached, which decides if an index loads through cuFile.
#include "memory/direct_file.h"
#include "support/buffers.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define BYTES (3 * MIB + 13)
#define SMALLEST_PAGE (4 * KIB)

static bool has_cached_page(int descriptor)
{
    unsigned char resident[BYTES / SMALLEST_PAGE + 1] = {0};
    void *pages = mmap(NULL, BYTES, PROT_READ, MAP_SHARED, descriptor, 0);
    MUST_SYSTEM(pages != MAP_FAILED && mincore(pages, BYTES, resident) == 0);
    munmap(pages, BYTES);
    return memchr(resident, 1, sizeof resident) != NULL;
}

static void test_guess(int descriptor, char *bytes)
{
    ok(!cg_file_seems_cached(descriptor, BYTES), "a file that is only on disk is not cached");
    usleep(50000); // for any read that the guess has started
    ok(!has_cached_page(descriptor) && !cg_file_seems_cached(descriptor, BYTES),
       "guessing reads none of it, so the next guess is the same");
    MUST_SYSTEM(pread(descriptor, bytes, BYTES, 0) == BYTES);
    if (preadv2(descriptor, &(struct iovec){bytes, 1}, 1, 0, RWF_NOWAIT) < 0)
        skip("a file that has been read", "the temporary folder has no reads that do not wait");
    else
        ok(cg_file_seems_cached(descriptor, BYTES), "once it has been read, it is cached");
}

int main(void)
{
    char *bytes = random_bytes(BYTES, 3);
    int descriptor = scratch_file(bytes, BYTES);
    MUST_SYSTEM(fsync(descriptor) == 0 &&
                posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED) == 0);
    if (has_cached_page(descriptor))
        skip("the suite", "the temporary folder keeps its files in memory");
    else
        test_guess(descriptor, bytes);
    close(descriptor);
    free(bytes);
    return tap_done();
}
