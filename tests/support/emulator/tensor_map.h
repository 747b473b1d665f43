// What the emulator's driver keeps in a tensor map.
struct EmulatedMap {
  const char *data;
  unsigned long long strides[5];  // in bytes; the first is an element's size
  unsigned extents[5], box[5], swizzle_bytes;
};
