#include "question.h"

#include <string.h>

void question_init(question *q, uint64_t query_count, uint64_t k)
{
    *q = (question){0};
    cgrt_query_desc_init(&q->desc, sizeof q->desc);
    q->desc.query_count = query_count;
    q->desc.k = k;
    q->desc.spaces = q->parts;
    q->desc.conditions = q->conditions;
}

void question_free(question *q)
{
    for (uint64_t i = 0; i < MODEL_SPACES; i++)
        vector_list_free(q->asked[i]);
}

static void add_part(question *q, const model *m, uint64_t space, double weight)
{
    const uint64_t i = q->desc.space_count++;
    cgrt_space_queries *part = &q->parts[i];
    cgrt_space_queries_init(part, sizeof *part);
    part->space = m->spaces[space].name;
    part->weight = weight;
    q->space_numbers[i] = space;
}

void question_init_probe(question *q, const model *m, uint64_t k)
{
    question_init(q, 1, k);
    add_part(q, m, 0, 1);
    const uint64_t dim = m->spaces[0].dim;
    if (is_sparse(m, 0)) {
        model drawing = *m;
        q->asked[0] = random_vectors(&drawing, 0, 1, 1);
        q->parts[0].values = q->asked[0].values;
        q->parts[0].token_offsets = q->asked[0].offsets;
        q->parts[0].terms = q->asked[0].terms;
        return;
    }
    float *query = q->asked[0].values = test_alloc(dim, sizeof *query);
    query[0] = query[dim > 1] = query[dim - 1] = 1;
    q->parts[0].values = query;
    q->exact = m->whole_numbers && m->spaces[0].metric != CGRT_METRIC_COSINE;
}

void question_add_space(question *q, model *m, uint64_t space, double weight, uint64_t most_tokens)
{
    const uint64_t i = q->desc.space_count;
    cgrt_space_queries *part = &q->parts[i];
    add_part(q, m, space, weight);
    if (most_tokens == STORED)
        return;
    q->asked[i] = random_vectors(m, space, q->desc.query_count, most_tokens);
    part->values = q->asked[i].values;
    part->token_offsets = has_offsets(m, space) ? q->asked[i].offsets : NULL;
    part->terms = q->asked[i].terms;
}

void question_add_condition(question *q, uint64_t attribute, cgrt_comparison comparison,
                            uint64_t value)
{
    cgrt_condition *condition = &q->conditions[q->desc.condition_count++];
    cgrt_condition_init(condition, sizeof *condition);
    condition->attribute = attribute_names[attribute];
    condition->comparison = comparison;
    condition->value = value;
}

cgrt_condition *question_add_junction(question *q, cgrt_comparison junction, uint64_t operands)
{
    question_add_condition(q, 0, junction, operands);
    cgrt_condition *added = &q->conditions[q->desc.condition_count - 1];
    added->attribute = NULL;
    return added;
}

uint64_t attribute_named(const char *name)
{
    uint64_t attribute = 0;
    while (strcmp(attribute_names[attribute], name) != 0)
        attribute++;
    return attribute;
}

uint64_t source_of(const model *m, const question *q, uint64_t part)
{
    const char *name = q->parts[part].from_space;
    for (uint64_t space = 0; name && space < m->space_count; space++)
        if (m->spaces[space].name && strcmp(m->spaces[space].name, name) == 0)
            return space;
    return q->space_numbers[part];
}
