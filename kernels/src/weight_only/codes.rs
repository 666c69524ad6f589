//! How the codes of one panel of filters lie in memory, for one input.

pub const LANES: usize = 16;
/// The filters that are stored side by side.
pub const PANEL: usize = 2 * LANES;

pub trait Codes: Copy + Default + Send + Sync {
    /// A code as a weight stores it.
    type Stored: Copy + Sync;

    /// Its place must still be zero.
    fn set(&mut self, filter: usize, code: Self::Stored);

    fn unpack(&self) -> [[f32; LANES]; 2];
}

/// The codes of the first filters in the low halves, and of the rest in the high.
#[derive(Clone, Copy, Default)]
pub struct Nibbles([u8; LANES]);

impl Codes for Nibbles {
    type Stored = u8;

    fn set(&mut self, filter: usize, code: u8) {
        self.0[filter % LANES] |= code << (4 * (filter / LANES));
    }

    #[inline(always)]
    fn unpack(&self) -> [[f32; LANES]; 2] {
        let mut codes = [[0.0; LANES]; 2];
        for (lane, pair) in self.0.iter().map(|pair| i32::from(*pair)).enumerate() {
            codes[0][lane] = (pair & 15) as f32;
            codes[1][lane] = (pair >> 4) as f32;
        }
        codes
    }
}

#[derive(Clone, Copy, Default)]
pub struct Bytes([[i8; LANES]; 2]);

impl Codes for Bytes {
    type Stored = i8;

    fn set(&mut self, filter: usize, code: i8) {
        self.0[filter / LANES][filter % LANES] = code;
    }

    #[inline(always)]
    fn unpack(&self) -> [[f32; LANES]; 2] {
        let mut codes = [[0.0; LANES]; 2];
        for (floats, bytes) in codes.iter_mut().zip(&self.0) {
            for (float, byte) in floats.iter_mut().zip(bytes) {
                *float = f32::from(*byte);
            }
        }
        codes
    }
}
