/* Whether this processor can run the other files. Asked at run time, since a cache may be shared between hosts. */
#include <cpuid.h>

int swe2_supported(void) {
    unsigned eax, ebx, ecx, edx;
    int has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
