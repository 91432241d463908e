#include "index/id_map.h"

#include "core/util.h"

#include <stdlib.h>

static uint64_t cell_mask(const cg_id_map *map)
{
    return 2 * map->capacity - 1;
}

static uint64_t home_of(const cg_id_map *map, uint64_t id)
{
    uint64_t mixed = (id ^ id >> 32) * 0x9E3779B97F4A7C15U;
    return ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9U) >> 30 & cell_mask(map);
}

// The id's cell, or the empty one where it would go.
static uint64_t cell_of(const cg_id_map *map, uint64_t id)
{
    uint64_t cell = home_of(map, id);
    while (map->cells[cell] && map->ids[map->cells[cell] - 1] != id)
        cell = (cell + 1) & cell_mask(map);
    return cell;
}

void cg_id_map_destroy(cg_id_map *map)
{
    free(map->ids);
    free(map->cells);
}

void cg_id_map_append(cg_id_map *map, uint64_t id)
{
    map->ids[map->count] = id;
    uint64_t cell = cell_of(map, id);
    map->cells[cell] = (uint32_t)++map->count;
}

bool cg_id_map_reserve(cg_id_map *map, uint64_t count)
{
    if (count <= map->capacity)
        return true;
    cg_id_map larger = {.capacity = (uint64_t)2 << cg_log2(cg_max(count - 1, 32))};
    larger.ids = malloc(larger.capacity * sizeof *larger.ids);
    larger.cells = calloc(2 * larger.capacity, sizeof *larger.cells);
    if (!larger.ids || !larger.cells) {
        cg_id_map_destroy(&larger);
        return false;
    }
    for (uint64_t slot = 0; slot < map->count; slot++)
        cg_id_map_append(&larger, map->ids[slot]);
    cg_id_map_destroy(map);
    *map = larger;
    return true;
}

uint32_t cg_id_map_find(const cg_id_map *map, uint64_t id)
{
    return map->count ? map->cells[cell_of(map, id)] - 1 : CG_NO_SLOT;
}

void cg_id_map_erase(cg_id_map *map, uint32_t slot)
{
    // Later entries of the run move back into the gap, unless that is before their home.
    uint64_t mask = cell_mask(map);
    uint64_t gap = cell_of(map, map->ids[slot]);
    for (uint64_t cell = (gap + 1) & mask; map->cells[cell]; cell = (cell + 1) & mask) {
        if (((cell - home_of(map, map->ids[map->cells[cell] - 1])) & mask) >=
            ((cell - gap) & mask)) {
            map->cells[gap] = map->cells[cell];
            gap = cell;
        }
    }
    map->cells[gap] = 0;
}

void cg_id_map_move(cg_id_map *map, uint32_t from, uint32_t to)
{
    map->cells[cell_of(map, map->ids[from])] = to + 1;
    map->ids[to] = map->ids[from];
}
