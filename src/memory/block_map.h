// Finds a block by its start or by any address inside it, both in constant time. Not thread-safe.
//
// A block of 2^c to 2^(c+1) bytes is also filed under the cell of 2^c bytes where it starts. An
// address inside it then lies in that cell or in one of the next two, for one of the sizes in use.
#ifndef CG_MEMORY_BLOCK_MAP_H
#define CG_MEMORY_BLOCK_MAP_H

#include <stdbool.h>
#include <stdint.h>

// The first member of whatever is filed.
typedef struct cg_map_entry {
    uint64_t address;
    uint64_t size;
    struct cg_map_entry *next[2];
} cg_map_entry;

// All zeros is an empty map.
typedef struct cg_block_map {
    // Two tables, one after the other: by start, and by cell.
    cg_map_entry **buckets;
    unsigned bucket_bits;
    // The second table is kept only once an address inside a block has been asked for.
    bool has_cells;
    uint64_t count;
    // Bit c is set once a block of class c was filed.
    uint64_t classes;
} cg_block_map;

void cg_block_map_destroy(cg_block_map *map);

bool cg_block_map_grow(cg_block_map *map);

// Must succeed before each insert, so that it cannot fail.
static inline bool cg_block_map_prepare(cg_block_map *map)
{
    return map->count < (uint64_t)1 << map->bucket_bits >> 1 || cg_block_map_grow(map);
}

void cg_block_map_insert(cg_block_map *map, cg_map_entry *entry);
void cg_block_map_remove(cg_block_map *map, cg_map_entry *entry);

cg_map_entry *cg_block_map_at(const cg_block_map *map, uint64_t address);
cg_map_entry *cg_block_map_around(cg_block_map *map, uint64_t address);

// Iterates in no useful order; NULL gives the first entry.
cg_map_entry *cg_block_map_next(const cg_block_map *map, const cg_map_entry *entry);

#endif
