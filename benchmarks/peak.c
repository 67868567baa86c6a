/* The most 8-bit multiply-accumulates that a core does on one path: its fastest form, on registers alone. */
#include PATH_SOURCE

#ifdef __x86_64__
#define IN_A_REGISTER "+v"
#else
#define IN_A_REGISTER "+w"
#endif

enum { SUMS = LANES == 8 ? 10 : 20 };

/* Returns how many it did. */
TARGET double multiply(long rounds) {
    Words sums[SUMS] = {0}, bytes = words_of(rounds), weights = words_of(-rounds);
    for (long round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < SUMS; i++) {
            __asm__ volatile("" : IN_A_REGISTER(bytes)); /* so that no product is taken out of the loop */
            sums[i] = ADDS_PAIRS ? plus_pairs(sums[i], bytes, weights) : dot(sums[i], bytes, weights);
        }
    }
    UNROLLED for (int i = 0; i < SUMS; i++) { __asm__ volatile("" : IN_A_REGISTER(sums[i])); }
    return 4.0 * LANES * SUMS * (double)rounds;
}
