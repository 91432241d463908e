#include "child.h"

#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

// High, so that it is never the socket's own number.
enum { CHILD_SOCKET = 200 };

child child_start(const rig *r, const char *role)
{
    int ends[2];
    child other = {0};
    MUST_SYSTEM(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], CHILD_SOCKET);
    char *words[] = {"child", (char *)role, r->gpu ? "cuda" : "cpu", NULL};
    MUST_SYSTEM(posix_spawn(&other.pid, "/proc/self/exe", &actions, NULL, words, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    other.socket = ends[0];
    return other;
}

bool child_finish(child *other)
{
    int status = -1;
    close(other->socket);
    return waitpid(other->pid, &status, 0) == other->pid && status == 0;
}

void child_kill(child *other)
{
    kill(other->pid, SIGKILL);
    child_finish(other);
}

void child_pause(const child *other)
{
    int status = 0;
    MUST_SYSTEM(kill(other->pid, SIGSTOP) == 0 && waitpid(other->pid, &status, WUNTRACED) > 0);
}

void play_if_child(int count, char **words, bool (*play)(rig *r, const char *role, int socket))
{
    if (count != 3)
        return;
    // Static, so that a leak checker still sees the handles at exit.
    static rig r;
    r.gpu = strcmp(words[2], "cuda") == 0;
    setenv("CGRT_BACKEND", words[2], 1);
    MUST(cgrt_context_create(NULL, &r.context));
    r.stream = role_stream(&r, CGRT_ROLE_GENERAL);
    r.pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, CGRT_AUTO));
    exit(play(&r, words[1], CHILD_SOCKET) ? EXIT_SUCCESS : EXIT_FAILURE);
}

void tell(int socket, const void *message, size_t size)
{
    MUST_SYSTEM(send(socket, message, size, MSG_NOSIGNAL) == (ssize_t)size);
}

size_t hear(int socket, void *message, size_t size)
{
    ssize_t got = recv(socket, message, size, 0);
    return got > 0 ? (size_t)got : 0;
}
