// From an id to its slot, and back. Not thread-safe.
#ifndef CG_INDEX_ID_MAP_H
#define CG_INDEX_ID_MAP_H

#include <stdbool.h>
#include <stdint.h>

#define CG_NO_SLOT UINT32_MAX

// All zeros is an empty map.
typedef struct cg_id_map {
    uint64_t *ids;
    // Open addressing; a cell holds a slot plus one, or 0.
    uint32_t *cells;
    uint64_t count;
    // The room in `ids`; there are twice as many cells.
    uint64_t capacity;
} cg_id_map;

void cg_id_map_destroy(cg_id_map *map);

// Makes room for `count` ids in all, so that appending cannot fail.
bool cg_id_map_reserve(cg_id_map *map, uint64_t count);
uint32_t cg_id_map_find(const cg_id_map *map, uint64_t id);
void cg_id_map_append(cg_id_map *map, uint64_t id);

// Neither changes `count`: the caller fills erased slots from the end, and then lowers it.
void cg_id_map_erase(cg_id_map *map, uint32_t slot);
void cg_id_map_move(cg_id_map *map, uint32_t from, uint32_t to);

#endif
