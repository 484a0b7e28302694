/* A stream is a queue, not a thread. A few shared threads take turns at those that have work. */
#include "internal.h"

#include <stdio.h>

struct fs_future {
    fs_engine *engine;
    fs_stream *stream; /* It may be gone once the run is over. */
    fs_tensor *outputs;
    fs_future *next;
    request asked;
    int is_done;
    fs_status status;
    char message[MESSAGE_BYTES];
    fs_tensor inputs[];
};

struct fs_stream {
    fs_future *first, *last; /* The first stays until it is over. */
    fs_stream *next;         /* Among those that have work, in the order of their turns. */
    int is_taken;
    uint64_t queued, finished;
};

static fs_stream *active;
static int threads, idle_threads, most_threads;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_finished = PTHREAD_COND_INITIALIZER;

/* Take a stream out of the active list, and put it at the end if it has work. */
static void requeue(fs_stream *stream) {
    fs_stream **link = &active;
    while (*link)
        if (*link == stream) *link = stream->next;
        else link = &(*link)->next;
    stream->next = NULL;
    if (stream->first) *link = stream;
}

static void finish_first(fs_stream *stream, fs_status status, const char *message) {
    fs_future *job = stream->first;
    snprintf(job->message, sizeof job->message, "%s", status ? message : "");
    job->status = status;
    job->is_done = 1;
    job->asked.state = NULL;
    stream->first = job->next;
    stream->finished++;
    stream->is_taken = 0;
    requeue(stream);
}

/* The caller holds the lock, which is free during the run. */
static void run_first(fs_stream *stream) {
    fs_future *job = stream->first;
    stream->is_taken = 1;
    fs_internal_unlock();
    fs_status status = fs_internal_run(job->engine, job->inputs, job->outputs, &job->asked);
    fs_engine_destroy(job->engine);
    fs_internal_lock();
    finish_first(stream, status, fs_last_error());
    pthread_cond_broadcast(&has_finished);
}

static void *serve(void *unused) {
    for (fs_internal_lock();;) {
        fs_stream *stream = active;
        while (stream && stream->is_taken) stream = stream->next;
        if (stream) {
            run_first(stream);
        } else {
            idle_threads++;
            fs_internal_wait(&has_work);
        }
    }
    return unused;
}

/* In a forked child, the work that was queued is the parent's. */
SHARED void fs_internal_forget_streams(void) {
    while (active) finish_first(active, FS_CANCELLED_ERROR, "the run is the parent process's");
    threads = idle_threads = 0;
    has_work = has_finished = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

SHARED fs_status fs_stream_create(fs_stream **stream) {
    NEED(stream);
    return (*stream = calloc(1, sizeof **stream)) ? FS_OK : NO_MEMORY();
}

SHARED void fs_stream_synchronize(fs_stream *stream) {
    if (!stream) return;
    fs_internal_lock();
    for (uint64_t end = stream->queued; stream->finished < end;) fs_internal_wait(&has_finished);
    fs_internal_unlock();
}

SHARED void fs_stream_destroy(fs_stream *stream) {
    fs_stream_synchronize(stream);
    free(stream);
}

/* Find a thread for a stream that has just got work. False if there is not even one. */
static int wake_thread(void) {
    pthread_t thread;
    if (!most_threads) most_threads = fs_internal_usable_cores() + 1;
    if (idle_threads) {
        idle_threads--;
        pthread_cond_signal(&has_work);
    } else if (threads < most_threads && !pthread_create(&thread, NULL, serve, NULL)) {
        pthread_detach(thread);
        threads++;
    }
    return threads;
}

SHARED fs_status fs_run_async(fs_engine *engine, fs_stream *stream, const fs_tensor *inputs,
                              fs_tensor *outputs, fs_future **future) {
    NEED(engine && stream && outputs && future && (inputs || !fs_input_count(engine)));
    size_t bytes = fs_input_count(engine) * sizeof *inputs;
    fs_future *job = *future = calloc(1, sizeof *job + bytes);
    if (!job) return NO_MEMORY();
    job->engine = engine;
    job->stream = stream;
    job->outputs = outputs;
    if (bytes) memcpy(job->inputs, inputs, bytes);
    fs_internal_lock();
    if (stream->first) {
        stream->last = stream->last->next = job;
    } else if (wake_thread()) {
        stream->last = stream->first = job;
        requeue(stream);
    } else {
        fs_internal_unlock();
        free(job);
        *future = NULL;
        return fs_internal_fail(FS_LIMIT_ERROR, "the system refused to start a thread");
    }
    stream->queued++;
    __atomic_add_fetch(&engine->users, 1, __ATOMIC_RELAXED);
    fs_internal_unlock();
    return FS_OK;
}

SHARED fs_status fs_enqueue(fs_engine *engine, void *cuda_stream, const fs_tensor *inputs,
                            fs_tensor *outputs, fs_future **future) {
    NEED(engine && outputs && future && (inputs || !fs_input_count(engine)));
    *future = NULL;
    if (!engine->gpu) return fs_internal_fail(FS_OPTION_ERROR, "this engine is not on a GPU");
    fs_future *job = calloc(1, sizeof *job);
    if (!job) return NO_MEMORY();
    job->engine = engine;
    job->asked = (request){.is_queued = 1, .stream = cuda_stream};
    fs_status status = fs_internal_run(engine, inputs, outputs, &job->asked);
    if (status) return free(job), status;
    job->is_done = !job->asked.is_deferred;
    __atomic_add_fetch(&engine->users, job->asked.is_deferred, __ATOMIC_RELAXED);
    *future = job;
    return FS_OK;
}

/* The first thread to wait for a run on a CUDA stream finishes it. */
static void await(fs_future *future) {
    fs_internal_lock();
    if (future->asked.is_deferred) {
        future->asked.is_deferred = 0;
        fs_internal_unlock();
        future->status = fs_internal_finish(future->engine, &future->asked);
        if (future->status) snprintf(future->message, MESSAGE_BYTES, "%s", fs_last_error());
        fs_engine_destroy(future->engine);
        fs_internal_lock();
        future->is_done = 1;
        pthread_cond_broadcast(&has_finished);
    }
    /* To do a run that is next in line here saves waiting for two threads to wake. */
    fs_stream *stream = future->is_done ? NULL : future->stream;
    if (stream && stream->first == future && !stream->is_taken) {
        run_first(stream);
        if (stream->first) wake_thread();
    }
    while (!future->is_done) fs_internal_wait(&has_finished);
    fs_internal_unlock();
}

SHARED fs_status fs_future_wait(fs_future *future) {
    NEED(future);
    await(future);
    return future->status ? fs_internal_fail(future->status, "%s", future->message) : FS_OK;
}

SHARED int fs_future_done(fs_future *future) {
    fs_internal_lock();
    int is_done = !future || future->is_done;
    if (!is_done && future->asked.is_deferred)
        is_done = GPU(future->engine)->is_finished(future->asked.context);
    fs_internal_unlock();
    return is_done;
}

SHARED void fs_future_cancel(fs_future *future) {
    if (!future) return;
    fs_internal_lock();
    future->asked.is_cancelled = 1;
    if (future->asked.state)
        __atomic_store_n(future->asked.state + RUN_CANCEL, 1, __ATOMIC_SEQ_CST);
    fs_internal_unlock();
}

SHARED void fs_future_destroy(fs_future *future) {
    if (future) await(future);
    free(future);
}
