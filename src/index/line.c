#include "index/line.h"

static bool join(cg_line *line, cg_ticket *ticket, bool only_if_empty)
{
    pthread_mutex_lock(&line->lock);
    cg_ticket **link = &line->first;
    while (*link && !only_if_empty && !pthread_equal((*link)->thread, pthread_self()))
        link = &(*link)->next;
    bool joins = !*link;
    if (joins) {
        *ticket = (cg_ticket){.thread = pthread_self()};
        cg_timed_cond_init(&ticket->called);
        *link = ticket;
    }
    pthread_mutex_unlock(&line->lock);
    return joins;
}

bool cg_line_join(cg_line *line, cg_ticket *ticket)
{
    return join(line, ticket, false);
}

bool cg_line_join_if_empty(cg_line *line, cg_ticket *ticket)
{
    return join(line, ticket, true);
}

bool cg_line_wait(cg_line *line, cg_ticket *ticket, uint64_t milliseconds)
{
    pthread_mutex_lock(&line->lock);
    if (line->first != ticket)
        cg_timed_wait(&ticket->called, &line->lock, cg_deadline_after(milliseconds, 1000000));
    bool has_turn = line->first == ticket;
    pthread_mutex_unlock(&line->lock);
    return has_turn;
}

void cg_line_leave(cg_line *line, cg_ticket *ticket)
{
    pthread_mutex_lock(&line->lock);
    cg_ticket **link = &line->first;
    while (*link != ticket)
        link = &(*link)->next;
    *link = ticket->next;
    if (link == &line->first && line->first)
        pthread_cond_signal(&line->first->called);
    pthread_mutex_unlock(&line->lock);
    pthread_cond_destroy(&ticket->called);
}
