// The codes' fixed rotation, which spreads a vector's length evenly over its values.
//
// The vector is padded with zeros to whole blocks, and cut into segments. In each segment: flip
// signs, apply a Hadamard transform to each block, deal the values out over the blocks, flip signs
// and transform again. The two rounds multiply lengths by CG_CODE_BLOCK exactly. On axes,
// each block is a segment of its own.
#ifndef CG_KERNELS_INDEX_ROTATION_H
#define CG_KERNELS_INDEX_ROTATION_H

#include "index/codes.h"

#define CG_SEGMENT_BLOCKS 16

// Bit i says whether round 0 or 1 negates the value in column 32 word + i.
CG_INLINE uint32_t cg_sign_flips(uint32_t round, uint32_t word)
{
    uint32_t mixed = (word * 2 + round + 1) * 0x9E3779B9U;
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6BU;
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35U;
    return mixed ^ mixed >> 16;
}

// Which value of a segment of so many blocks the second round takes for this place.
CG_INLINE uint32_t cg_dealt_from(uint32_t block, uint32_t place, uint32_t blocks)
{
    return place * blocks + block;
}

#endif
