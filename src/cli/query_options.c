// The options of a search, and the filters that other commands share with it.
#include "cli/corpus.h"

#include <stdlib.h>

void query_options_read(query_options *query, const arguments *given)
{
    cgrt_query_desc *desc = &query->desc;
    cgrt_query_desc_init(desc, sizeof *desc);
    desc->k = option_count(given, OPTION_K, CGRT_SEARCH_MAX_K, desc->k);
    desc->group_by = given->options[OPTION_GROUP_BY];
    cgrt_space_queries_init(&query->space, sizeof query->space);
    query->space.space = given->options[OPTION_SPACE];
    query->space.from_space = given->options[OPTION_FROM_SPACE];
    desc->spaces = &query->space;
    desc->space_count = 1;
    query->conditions.count = 0;
    if (given->options[OPTION_THRESHOLD]) {
        desc->threshold = (float)option_number(given, OPTION_THRESHOLD, 0);
        desc->flags |= CGRT_QUERY_THRESHOLD;
    }
    if (given->options[OPTION_AMONG]) {
        number_list list = id_list_read(given->options[OPTION_AMONG]);
        desc->among_ids = list.values;
        desc->among_count = list.count;
    }
    if (given->options[OPTION_EXCLUDE]) {
        number_list list = id_list_read(given->options[OPTION_EXCLUDE]);
        desc->exclude_ids = list.values;
        desc->exclude_count = list.count;
    }
}

void query_options_read_conditions(query_options *query, const arguments *given, cgrt_index *index)
{
    const cgrt_index_schema schema = schema_of(index);
    for (unsigned i = 0; option_repeat(given, OPTION_WHERE, i); i++)
        condition_list_add(&query->conditions, option_repeat(given, OPTION_WHERE, i), &schema);
    query->desc.conditions = query->conditions.entries;
    query->desc.condition_count = query->conditions.count;
}

void query_options_free(query_options *query)
{
    condition_list_free(&query->conditions);
    free((void *)query->desc.among_ids);
    free((void *)query->desc.exclude_ids);
}
