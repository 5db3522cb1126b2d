// All that bcc needs of a kernel's headers. It stands in for <linux/kconfig.h>, and the other
// headers that bcc asks for are empty, so that a node needs none installed.

typedef unsigned char u8, __u8;
typedef unsigned short u16, __u16, __be16, __le16, __sum16;
typedef unsigned int u32, __u32, __be32, __wsum;
typedef unsigned long long u64, __u64, __be64;
typedef signed char s8, __s8;
typedef short s16, __s16;
typedef int s32, __s32;
typedef long long s64, __s64;
typedef unsigned long size_t, uintptr_t;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)
#define EEXIST 17
#define PAGE_SIZE 4096
#define CONFIG_BPF_SYSCALL 1
#define KERNEL_VERSION(major, minor, patch) (((major) << 16) + ((minor) << 8) + (patch))
#define LINUX_VERSION_CODE KERNEL_VERSION(5, 10, 0)

#define __aligned_u64 __u64 __attribute__((aligned(8)))
#define __always_inline inline __attribute__((always_inline))

// bcc cannot load a function that is not inlined.
#define INLINE static __always_inline
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define offsetof(type, member) __builtin_offsetof(type, member)
#define READ_ONCE(place) (*(volatile typeof(place) *)&(place))
#define barrier() asm volatile("" ::: "memory")
// Keeps the compiler from dropping or moving a bounds check that the verifier needs to see.
#define opaque(variable) asm volatile("" : "+r"(variable))
#define big16(number) __builtin_bswap16(number)
#define big32(number) __builtin_bswap32(number)
