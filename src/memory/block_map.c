#include "memory/block_map.h"

#include "core/util.h"

#include <stdlib.h>

enum { BY_START, BY_CELL, TABLES };
enum { FIRST_BUCKET_BITS = 6 };

static cg_map_entry **bucket(const cg_block_map *map, uint64_t table, uint64_t key)
{
    // Addresses come in regular strides, which one multiplication alone would leave in clusters.
    uint64_t mixed = key * 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15U;
    return &map->buckets[(table << map->bucket_bits) + (mixed >> (64 - map->bucket_bits))];
}

static uint64_t cell_key(uint64_t cell, unsigned size_class)
{
    return cell * 64 + size_class;
}

static cg_map_entry **bucket_of(const cg_block_map *map, uint64_t table, const cg_map_entry *entry)
{
    unsigned size_class = cg_log2(entry->size);
    return bucket(map, table,
                  table == BY_START ? entry->address
                                    : cell_key(entry->address >> size_class, size_class));
}

void cg_block_map_destroy(cg_block_map *map)
{
    free(map->buckets);
}

static inline void file_entry(cg_block_map *map, uint64_t table, cg_map_entry *entry)
{
    cg_map_entry **head = bucket_of(map, table, entry);
    entry->next[table] = *head;
    *head = entry;
}

static inline void unfile_entry(cg_block_map *map, uint64_t table, cg_map_entry *entry)
{
    cg_map_entry **link = bucket_of(map, table, entry);
    while (*link != entry)
        link = &(*link)->next[table];
    *link = entry->next[table];
}

void cg_block_map_insert(cg_block_map *map, cg_map_entry *entry)
{
    file_entry(map, BY_START, entry);
    if (map->has_cells)
        file_entry(map, BY_CELL, entry);
    map->classes |= (uint64_t)1 << cg_log2(entry->size);
    map->count++;
}

void cg_block_map_remove(cg_block_map *map, cg_map_entry *entry)
{
    unfile_entry(map, BY_START, entry);
    if (map->has_cells)
        unfile_entry(map, BY_CELL, entry);
    map->count--;
}

bool cg_block_map_grow(cg_block_map *map)
{
    cg_block_map larger = {.bucket_bits = map->buckets ? map->bucket_bits + 1 : FIRST_BUCKET_BITS};
    larger.buckets = calloc((size_t)TABLES << larger.bucket_bits, sizeof(cg_map_entry *));
    if (!larger.buckets)
        return false;
    for (cg_map_entry *entry = cg_block_map_next(map, NULL); entry;) {
        cg_map_entry *next = cg_block_map_next(map, entry);
        cg_block_map_insert(&larger, entry);
        entry = next;
    }
    free(map->buckets);
    *map = larger;
    return true;
}

cg_map_entry *cg_block_map_at(const cg_block_map *map, uint64_t address)
{
    cg_map_entry *entry = map->count ? *bucket(map, BY_START, address) : NULL;
    while (entry && entry->address != address)
        entry = entry->next[BY_START];
    return entry;
}

cg_map_entry *cg_block_map_around(cg_block_map *map, uint64_t address)
{
    cg_map_entry *entry = cg_block_map_at(map, address);
    if (!entry && !map->has_cells) {
        for (cg_map_entry *each = cg_block_map_next(map, NULL); each;
             each = cg_block_map_next(map, each))
            file_entry(map, BY_CELL, each);
        map->has_cells = true;
    }
    for (uint64_t classes = map->count ? map->classes : 0; classes && !entry;
         classes &= classes - 1) {
        unsigned size_class = (unsigned)__builtin_ctzll(classes);
        for (uint64_t back = 0; back < 3 && !entry; back++) {
            entry = *bucket(map, BY_CELL, cell_key((address >> size_class) - back, size_class));
            while (entry && address - entry->address >= entry->size)
                entry = entry->next[BY_CELL];
        }
    }
    return entry;
}

cg_map_entry *cg_block_map_next(const cg_block_map *map, const cg_map_entry *entry)
{
    if (entry && entry->next[BY_START])
        return entry->next[BY_START];
    if (!map->count)
        return NULL;
    cg_map_entry **end = map->buckets + ((uint64_t)1 << map->bucket_bits);
    for (cg_map_entry **head = entry ? bucket_of(map, BY_START, entry) + 1 : map->buckets;
         head < end; head++)
        if (*head)
            return *head;
    return NULL;
}
