/* Counts a process's live heap bytes, and their highest value. For glibc, through LD_PRELOAD. */
#include <errno.h>
#include <malloc.h>

void *__libc_malloc(size_t);
void *__libc_calloc(size_t, size_t);
void *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

long heap_live, heap_peak;

static void *counted(void *block, long sign) {
    long change = sign * (long)malloc_usable_size(block);
    long live = __atomic_add_fetch(&heap_live, change, __ATOMIC_RELAXED);
    if (live > heap_peak) heap_peak = live;
    return block;
}

void *malloc(size_t size) { return counted(__libc_malloc(size), 1); }
void *calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size), 1); }
void *memalign(size_t align, size_t size) { return counted(__libc_memalign(align, size), 1); }
void *aligned_alloc(size_t align, size_t size) { return memalign(align, size); }
void free(void *block) { __libc_free(counted(block, -1)); }

void *realloc(void *block, size_t size) {
    return counted(__libc_realloc(counted(block, -1), size), 1);
}

int posix_memalign(void **block, size_t align, size_t size) {
    *block = memalign(align, size);
    return *block ? 0 : ENOMEM;
}
