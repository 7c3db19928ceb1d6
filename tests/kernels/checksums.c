/* Prints a checksum of each kernel's output on seeded cases, to compare builds
 * with no Python.
 *
 *     checksums avx2|portable
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define CASES 400

static ptrdiff_t up_to(ptrdiff_t most) {
  static uint64_t state;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return 1 + (ptrdiff_t)(state >> 33) % most;
}

static ptrdiff_t any_side(void) { return up_to(up_to(4) == 1 ? 9 : 200); }

/* Noise, stored in one of the layouts that have their own loop. */
static Picture new_source(ptrdiff_t height, ptrdiff_t width) {
  const Picture layouts[] = {
      {NULL, height, width, 3, 3 * width, 3, 1, false, NULL},
      {NULL, height, width, 4, 4 * width, 4, 1, false, NULL},
      {NULL, height, width, 3, width, 1, height * width, false, NULL},
      {NULL, height, width, 3, 3, 3 * height, 1, false, NULL},
      {NULL, height, width, 4, 4, 4 * height, 1, false, NULL},
  };
  Picture source = layouts[up_to(5) - 1];
  source.data = malloc(height * width * source.channels);
  for (ptrdiff_t i = 0; i < height * width * source.channels; i++)
    source.data[i] = (uint8_t)up_to(256);
  return source;
}

static void print_checksum(const char *kernel, const void *data,
                           ptrdiff_t bytes) {
  uint64_t hash = 14695981039346656037u; /* FNV-1a */
  for (ptrdiff_t i = 0; i < bytes; i++)
    hash = (hash ^ ((uint8_t *)data)[i]) * 1099511628211u;
  printf("%s %016llx\n", kernel, (unsigned long long)hash);
}

static void resize_case(const Loops *loops) {
  ptrdiff_t source_height = any_side(), source_width = any_side();
  ptrdiff_t height = up_to(5) == 1 ? source_height : any_side();
  ptrdiff_t width = up_to(5) == 1 ? source_width : any_side();
  ptrdiff_t item = up_to(2) == 1 ? 1 : 4, plane = height * width * item;
  Picture source = new_source(source_height, source_width);
  Picture target = {
      malloc(3 * plane), height, width, 3, width * item, item, plane,
      item == 4,         NULL};
  for (int down_first = 0; down_first < 2; down_first++) {
    resize_as_pillow(loops, &source, &target,
                     (Band){0, source_height, 0, height}, down_first);
    print_checksum("pillow", target.data, 3 * plane);
  }
  for (int block = 0; block <= 8; block += block ? block : 1) {
    resize_as_torch(loops, &source, &target, block,
                    !target.is_float || up_to(2) == 1);
    print_checksum("torch", target.data, 3 * plane);
  }
  free(source.data);
  free(target.data);
}

static void patch_case(void) {
  PatchShape shape = {12 + up_to(4), 2, 2};
  ptrdiff_t height = 2 * shape.side * up_to(3),
            width = 2 * shape.side * up_to(3);
  Picture source = new_source(height, width);
  float table[3 * 256], *out = malloc(6 * height * width * sizeof(float));
  for (int i = 0; i < 3 * 256; i++)
    table[i] = (float)i;
  write_patches(&source, 1, 0, table, shape, out);
  print_checksum("patches", out, 6 * height * width * sizeof(float));
  free(source.data);
  free(out);
}

int main(int count, char **arguments) {
  const Loops *loops = count > 1 && !strcmp(arguments[1], "avx2")
                           ? avx2_loops()
                           : &portable_loops;
  for (int i = 0; loops && i < CASES; i++) {
    resize_case(loops);
    patch_case();
  }
  return !loops;
}
