/*
 * Gives the mock driver streams, graphs and kernels, so that the GPU tests can run without a GPU.
 * One build of the kernels stands for every image, and a grid has at most MOST_BLOCKS.
 */
#include "tests/emulator/blocks.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/cuda_api.h"
#include "proto/layout.h"
#include "proto/parameters.h"
extern "C" {
#include "base/cuda_api.h"
}

constexpr uint32_t MOST_BLOCKS = 3;
enum { NOT_FOUND = 500, NOT_READY = 600 };

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Clock = std::chrono::steady_clock;

struct Capture {
    uint64_t id;
    Graph graph;
    bool open;
};

struct Stream {
    std::deque<Work> queue; /* The first is running. */
    std::condition_variable changed;
    std::shared_ptr<Capture> capture;
    uint64_t queued, done;
    bool destroyed;
};

struct Event {
    std::shared_future<Clock::time_point> reached;
    std::shared_ptr<Capture> capture;
};

static auto &lock = *new std::mutex;
static auto &streams =
    *new std::vector<Stream *>; /* None is freed, so any thread may wait for one. */

static void serve(Stream *stream)
{
    for (std::unique_lock held(lock);; stream->changed.notify_all()) {
        stream->changed.wait(held, [&] { return !stream->queue.empty() || stream->destroyed; });
        if (stream->queue.empty())
            return;
        Work &work = stream->queue.front();
        held.unlock();
        work();
        held.lock();
        stream->queue.pop_front();
        stream->done++;
    }
}

static Stream *make_stream()
{
    std::lock_guard held(lock);
    streams.push_back(new Stream());
    std::thread(serve, streams.back()).detach();
    return streams.back();
}

static Stream *find(void *stream)
{
    static Stream *const fallback = make_stream();
    return stream && stream != XPD_CU_STREAM_PER_THREAD ? (Stream *)stream : fallback;
}

static Capture *capture_of(void *stream)
{
    Capture *capture = find(stream)->capture.get();
    return capture && capture->open ? capture : nullptr;
}

/*
 * A graph runs its work in the order of the capture, which suits all its edges. The default
 * stream is synchronous.
 */
static int queue(void *given, Work work)
{
    Stream *stream = find(given);
    Capture *capture = capture_of(given);
    std::unique_lock held(lock);
    if (capture) {
        capture->graph.push_back(std::move(work));
        return 0;
    }
    stream->queue.push_back(std::move(work));
    stream->queued++;
    stream->changed.notify_all();
    stream->changed.wait(held, [&] { return given || stream->queue.empty(); });
    return 0;
}

template <class... Parameters>
static Work bind(void *function, void **given)
{
    std::tuple<Parameters...> values{*(Parameters *)*given++...};
    return [=] { std::apply((void (*)(Parameters...))function, values); };
}

extern "C" {
int cuStreamCreate(void **stream, unsigned)
{
    *stream = make_stream();
    return 0;
}

int cuStreamCreateWithPriority(void **stream, unsigned flags, int)
{
    return cuStreamCreate(stream, flags);
}

int cuStreamDestroy_v2(Stream *stream)
{
    std::lock_guard held(lock);
    stream->destroyed = true;
    stream->changed.notify_all();
    return 0;
}

int cuStreamQuery(void *given)
{
    Stream *stream = find(given);
    std::lock_guard held(lock);
    return stream->queue.empty() ? 0 : NOT_READY;
}

int cuStreamSynchronize(void *given)
{
    Stream *stream = find(given);
    std::unique_lock held(lock);
    stream->changed.wait(held, [stream, all = stream->queued] { return stream->done >= all; });
    return 0;
}

int cuCtxSynchronize()
{
    for (Stream *stream : (std::lock_guard(lock), std::vector(streams)))
        cuStreamSynchronize(stream);
    return 0;
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream)
{
    return queue(stream, [=] { memcpy(to, from, bytes); });
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream)
{
    return cuMemcpyAsync(to, from, bytes, stream);
}

int cuMemcpyHtoDAsync_v2(void *to, const char *from, size_t bytes, void *stream)
{
    return queue(stream, [to, staged = std::string(from, bytes)] {
        memcpy(to, staged.data(), staged.size());
    });
}

int cuMemsetD8Async(void *to, unsigned char byte, size_t bytes, void *stream)
{
    return queue(stream, [=] { memset(to, byte, bytes); });
}

int cuMemAlloc_v2(void **memory, size_t bytes)
{
    return posix_memalign(memory, 256, bytes);
}

int cuMemHostAlloc(void **memory, size_t bytes, unsigned)
{
    return cuMemAlloc_v2(memory, bytes);
}

int cuMemFree_v2(void *memory)
{
    cuCtxSynchronize();
    free(memory);
    return 0;
}

int cuMemFreeHost(void *memory)
{
    return cuMemFree_v2(memory);
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return 0;
}

int cuModuleLoadData(void **module, const void *)
{
    Dl_info self;
    dladdr((void *)cuModuleLoadData, &self);
    *module = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
    *function = dlsym(module, name);
    return *function ? 0 : NOT_FOUND;
}

int cuLaunchKernelEx(const xpd_cu_launch_t *launch, void *function, void **given, void **)
{
    Dl_info about;
    dladdr(function, &about);
    std::string name = about.dli_sname;
    Work kernel = name == "xpd_note"             ? bind<xpd_note_t>(function, given)
                  : name == "xpd_copy_runs"      ? bind<xpd_runs_copy_t>(function, given)
                  : name == "xpd_choices_kernel" ? bind<xpd_choices_job_t>(function, given)
                  : name == "xpd_stamp"          ? bind<xpd_view_t, uint32_t>(function, given)
                  : name == "xpd_ring" ? bind<xpd_view_t, xpd_job_t, xpd_job_t>(function, given)
                                       : bind<xpd_view_t, xpd_job_t>(function, given);
    uint32_t blocks = std::min(launch->grid[0], MOST_BLOCKS), threads = launch->block[0];
    return queue(launch->stream, [=] { emulator::run_grid(blocks, threads, kernel); });
}

int cuEventCreate(Event **event, unsigned)
{
    *event = new Event();
    return 0;
}

int cuEventDestroy_v2(Event *event)
{
    delete event;
    return 0;
}

int cuEventRecord(Event *event, void *stream)
{
    *event = {{}, find(stream)->capture};
    if (capture_of(stream))
        return 0;
    auto reached = std::make_shared<std::promise<Clock::time_point>>();
    event->reached = reached->get_future();
    return queue(stream, [=] { reached->set_value(Clock::now()); });
}

int cuEventElapsedTime(float *ms, Event *start, Event *end)
{
    *ms =
        std::chrono::duration<float, std::milli>(end->reached.get() - start->reached.get()).count();
    return 0;
}

int cuStreamWaitEvent(void *stream, Event *event, unsigned)
{
    if (event->reached.valid())
        return queue(stream, [reached = event->reached] { reached.wait(); });
    find(stream)->capture = event->capture;
    return 0;
}

int cuStreamBeginCapture_v2(void *stream, int)
{
    static std::atomic<uint64_t> captures;
    find(stream)->capture = std::make_shared<Capture>(Capture{++captures, {}, true});
    return 0;
}

int cuStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, void **, const void **,
                              size_t *)
{
    Capture *capture = capture_of(stream);
    *status = capture != nullptr;
    *id = capture ? capture->id : 0;
    return 0;
}

int cuStreamEndCapture(void *stream, Graph **graph)
{
    *graph = new Graph(capture_of(stream)->graph);
    capture_of(stream)->open = false;
    return 0;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t)
{
    *executable = new Graph(*graph);
    return 0;
}

int cuGraphLaunch(Graph *graph, void *stream)
{
    for (const Work &work : *graph)
        queue(stream, work);
    return 0;
}

int cuGraphDestroy(Graph *graph)
{
    delete graph;
    return 0;
}

int cuGraphExecDestroy(Graph *graph)
{
    return cuGraphDestroy(graph);
}
}
