// Reading a file's records, after its sections, and making their changes.
#ifndef CG_INDEX_FILE_REPLAY_H
#define CG_INDEX_FILE_REPLAY_H

#include "index/file/contents.h"
#include "index/file/sections.h"

// With no `writer`, it only checks the records. `schema` and `summary` come in as the sections
// have them, and leave as the last record has them.
cgrt_error *cg_replay_records(cg_sections *file, const cg_progress *progress, cg_writer *writer,
                              cg_schema **schema, cg_record_summary *summary);

#endif
