// Removing a test's temporary folder.
#ifndef CG_TESTS_SUPPORT_FOLDER_H
#define CG_TESTS_SUPPORT_FOLDER_H

#include "tap.h"

#include <ftw.h>
#include <stdio.h>

static inline int remove_entry(const char *path, const struct stat *status, int kind,
                               struct FTW *where)
{
    (void)status;
    (void)kind;
    (void)where;
    return remove(path);
}

static inline void remove_folder(const char *folder)
{
    MUST_SYSTEM(nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS) == 0);
}

#endif
