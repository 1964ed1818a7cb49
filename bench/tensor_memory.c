/* Peak tensor memory of a CPU process, measured from outside through LD_PRELOAD (glibc).
 *
 * PyTorch takes all CPU tensor storage from posix_memalign, so the bytes live there are its counterpart of
 * torch.cuda.max_memory_allocated. Unlike torch.profiler, this sees the tensors that gloo's threads free, and is
 * cheap enough for a timed run. Each new peak goes to the file $TENSOR_PEAK_DIR/<pid>. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TENSOR_ALIGNMENT 64
#define MARK ((uintptr_t)0x9e3779b97f4a7c15)

void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *block);

static atomic_size_t live, peak;

/* A counted block carries a mark in its last word, by which free() knows it. */
static uintptr_t *last_word(void *block) { return (uintptr_t *)((char *)block + malloc_usable_size(block)) - 1; }

static void write_peak(void) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d", getenv("TENSOR_PEAK_DIR"), getpid());
    int file = open(path, O_WRONLY | O_CREAT, 0644);
    dprintf(file, "%zu", atomic_load(&peak));
    close(file);
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    void *block = __libc_memalign(alignment, size + sizeof(uintptr_t));
    if (!block) return ENOMEM;
    *result = block;
    if (alignment < TENSOR_ALIGNMENT) return 0;
    *last_word(block) = MARK ^ (uintptr_t)block;
    size_t now = live += malloc_usable_size(block), before = peak;
    while (now > before) {
        if (atomic_compare_exchange_weak(&peak, &before, now)) {
            write_peak();
            break;
        }
    }
    return 0;
}

void free(void *block) {
    if (block && (uintptr_t)block % TENSOR_ALIGNMENT == 0 && *last_word(block) == (MARK ^ (uintptr_t)block)) {
        *last_word(block) = 0;
        live -= malloc_usable_size(block);
    }
    __libc_free(block);
}
