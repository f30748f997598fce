// A halo's cells: packing and unpacking all faces of all fields, and folding ghosts into their owners.

struct Fields {
  char* addresses[32];
  unsigned count, stride, size;
};

struct Face {
  u64 first, cells;
  char* packed;
  const unsigned* meetings;
};

struct Faces {
  Guard guard;
  Fields fields;
  const u64* indices;
  u64 half;
  bool packs;
  Face faces[32];
};

template <typename Word> __device__ __forceinline__ void copy_cells(const Faces& all, const Face face, char* packed) {
  const Fields& fields = all.fields;
  for (u64 at = thread_index(); at < face.cells * fields.count; at += thread_count()) {
    const u64 cell = at / fields.count, field = at - cell * fields.count;
    const u64 index = all.indices ? all.indices[face.first + cell] : face.first + cell;
    Word* ours = (Word*)(fields.addresses[field] + index * fields.size);
    Word* theirs = (Word*)(packed + (cell * fields.stride + field) * fields.size);
    Word *src = all.packs ? ours : theirs, *dst = all.packs ? theirs : ours;
#pragma unroll 1
    for (unsigned word = 0; word < fields.size / sizeof(Word); word++) dst[word] = src[word];
  }
}

// A row of blocks for each face.
extern "C" __global__ void copy_faces(const Faces all) {
  guarded(all.guard, [&] {
    const Face face = all.faces[blockIdx.y];
    // Cells are packed before their meeting, and unpacked after it.
    char* packed = face.packed + (face.meetings ? (*face.meetings + all.packs) % 2 * all.half : 0);
    u64 bits = (u64)packed | all.fields.size;
#pragma unroll 1
    for (unsigned field = 0; field < all.fields.count; field++) bits |= (u64)all.fields.addresses[field];
    if (bits % 8 == 0) copy_cells<u64>(all, face, packed);
    else if (bits % 4 == 0) copy_cells<unsigned>(all, face, packed);
    else copy_cells<char>(all, face, packed);
  });
}

struct Accumulation {
  Guard guard;
  Fields fields;
  const u64 *owners, *starts, *ghosts;
  const char* packed;
  u64 count;
  unsigned element, op;
};

// Rounds after each ghost, as the host does.
template <typename Rule> __device__ __forceinline__ void accumulate_as(const Accumulation& all) {
  typedef typename Rule::Stored Stored;
  for (u64 at = thread_index(); at < all.count * all.fields.count; at += thread_count()) {
    const u64 owner = at / all.fields.count, field = at - owner * all.fields.count;
    Stored* cell = (Stored*)all.fields.addresses[field] + all.owners[owner];
    Stored total = *cell;
#pragma unroll 1
    for (u64 ghost = all.starts[owner]; ghost < all.starts[owner + 1]; ghost++) {
      const Stored theirs = ((const Stored*)all.packed)[all.ghosts[ghost] * all.fields.stride + field];
      total = Rule::narrow(Rule::combine(Rule::widen(total), Rule::widen(theirs), all.op), SUM, 1);
    }
    *cell = total;
  }
}

extern "C" __global__ void accumulate(const Accumulation all) {
  guarded(all.guard, [&] {
    switch (all.element) {
#define ACCUMULATE(number, name, ...) case number: return accumulate_as<__VA_ARGS__>(all);
      FOR_EACH_ELEMENT(ACCUMULATE)
    }
  });
}
