/* What all the engines of a process share: the lock, the pool, and each thread's last error. */
#include "internal.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pool *pools;
static __thread char last_error[MESSAGE_BYTES];

SHARED const char *fs_last_error(void) { return last_error; }

SHARED fs_status fs_internal_fail(fs_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

/* A child has only the thread that forked. Its next run starts workers of its own. */
static void after_fork(void) {
    for (pool *each = pools; each; each = each->next) {
        memset(each->memory, 0, sizeof each->memory);
        each->workers = 0;
    }
    fs_internal_forget_streams();
    fs_internal_unlock();
}

static void watch_forks(void) { pthread_atfork(fs_internal_lock, fs_internal_unlock, after_fork); }

SHARED void fs_internal_lock(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
}

SHARED void fs_internal_unlock(void) { pthread_mutex_unlock(&lock); }

SHARED void fs_internal_wait(pthread_cond_t *changed) { pthread_cond_wait(changed, &lock); }

static long read_number(const char *path, const char *format) {
    long number = 0;
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    if (fscanf(file, format, &number) != 1) number = 0;
    fclose(file);
    return number;
}

/* How many threads can really run at once, under this process's affinity and CPU quota. */
SHARED int fs_internal_usable_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_THREADS : CPU_COUNT(&allowed);
    long quota = read_number("/sys/fs/cgroup/cpu.max", "%ld");
    long period = read_number("/sys/fs/cgroup/cpu.max", "%*s %ld");
    if (!period) {
        quota = read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "%ld");
        period = read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "%ld");
    }
    if (quota > 0 && period > 0 && quota < cores * period) cores = (quota + period - 1) / period;
    return cores < MAX_THREADS ? (int)cores : MAX_THREADS;
}

SHARED fs_status fs_internal_pool(const program *program, pool **found) {
    fs_internal_lock();
    pool *each = pools;
    while (each && strcmp(each->owner->pool_digest, program->pool_digest)) each = each->next;
    if (!each && !posix_memalign((void **)&each, 128, sizeof *each)) {
        *each = (pool){.owner = program, .next = pools};
        pools = each;
    }
    fs_internal_unlock();
    *found = each;
    return each ? FS_OK : NO_MEMORY();
}

/* The caller holds the lock. */
SHARED void fs_internal_grow(pool *pool, word workers) {
    if (pool->workers >= workers) return;
    pool->owner->code->start_workers(pool->memory, workers);
    pool->workers = workers;
}
