// An attribute's column holds keys, whose order as unsigned numbers is the order of its values. A
// value is the 8 bytes of the attribute's type, as callers and files have it.
#ifndef CG_INDEX_ATTRIBUTE_H
#define CG_INDEX_ATTRIBUTE_H

#include <cgrt/index_schema.h>
#include <stddef.h>

#define CG_SIGN_BIT ((uint64_t)1 << 63)

static inline const char *cg_attribute_type_name(cgrt_attribute_type type)
{
    static const char *const names[] = {[CGRT_ATTRIBUTE_UINT64] = "uint64",
                                        [CGRT_ATTRIBUTE_INT64] = "int64",
                                        [CGRT_ATTRIBUTE_FLOAT64] = "float64"};
    return type < sizeof names / sizeof *names ? names[type] : NULL;
}

static inline uint64_t cg_key_of_zero(cgrt_attribute_type type)
{
    return type == CGRT_ATTRIBUTE_UINT64 ? 0 : CG_SIGN_BIT;
}

// False for a NaN. Both zeros get one key, and neighbouring values get neighbouring keys.
static inline bool cg_attribute_key(cgrt_attribute_type type, uint64_t value, uint64_t *key)
{
    const uint64_t infinity = (uint64_t)0x7FF << 52;
    if (type != CGRT_ATTRIBUTE_FLOAT64) {
        *key = value ^ cg_key_of_zero(type);
        return true;
    }
    uint64_t magnitude = value & ~CG_SIGN_BIT;
    *key = value & CG_SIGN_BIT ? CG_SIGN_BIT - magnitude : CG_SIGN_BIT + magnitude;
    return magnitude <= infinity;
}

static inline uint64_t cg_attribute_value(cgrt_attribute_type type, uint64_t key)
{
    if (type == CGRT_ATTRIBUTE_FLOAT64 && key < CG_SIGN_BIT)
        return (CG_SIGN_BIT - key) | CG_SIGN_BIT;
    return key ^ cg_key_of_zero(type);
}

#endif
